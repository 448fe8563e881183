"""Runs on Modal: the launch, the container's life, what it keeps on a Volume, and the way back.

Only `service.py`, `app.py` and `entry.py` import the `modal` client.
"""
