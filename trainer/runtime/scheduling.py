"""Tells a rank that is slow from one that is kept waiting for a core."""

import os


def queued_s() -> float:
    """How long the main thread has been ready to run with no core to run on; 0 if unknown."""
    try:
        fd = os.open("/proc/self/schedstat", os.O_RDONLY)
        try:
            return int(os.read(fd, 256).split()[1]) / 1e9
        finally:
            os.close(fd)
    except (OSError, ValueError, IndexError):
        return 0.0
