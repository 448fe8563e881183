"""What the supervisor, the ranks and the dashboard share. Nothing here imports torch."""
