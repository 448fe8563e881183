"""What the ranks run. These scripts note their own times."""
