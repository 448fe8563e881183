"""What this machine offers: GPUs, memory, storage and locks."""
