"""The built-in GPT-2 trainer. `settings` needs no torch, so nothing is imported here."""
