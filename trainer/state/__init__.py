"""Tracked state: capturing it, copying it to memory or disk, and putting it back."""
