"""The file in memory that a rank's output goes to first.

Unlike a pipe it never makes the rank wait, and unlike a log it cannot meet a full disk. What has
been copied from it is freed.
"""

import ctypes
import functools
import os
from contextlib import suppress
from pathlib import Path

from ftsup.protocol.rundir import path_to_descriptor

_FREE_AT_ONCE_BYTES = 1 << 20
# For a rank's last words.
_KEPT_BYTES = 1 << 16
_PUNCH_HOLE_KEEP_SIZE = 3


class Spool:
    def __init__(self, on_disk: Path) -> None:
        """`on_disk` stands in where the system cannot free the beginning of a file in memory."""
        self._freed = 0
        self._fd: int | None = None
        self.path = on_disk
        if _works_in_memory():
            self._fd = os.memfd_create("ftsup-output")
            self.path = path_to_descriptor(self._fd) or on_disk

    @property
    def size(self) -> int:
        try:
            return os.stat(self.path if self._fd is None else self._fd).st_size
        except OSError:
            return 0

    def free(self, up_to: int) -> None:
        end = max(up_to - _KEPT_BYTES, 0)
        # A script that opens /dev/stdout anew empties the file.
        self._freed = min(self._freed, end)
        if self._fd is not None and end - self._freed >= _FREE_AT_ONCE_BYTES:
            _punch(self._fd, end)
            self._freed = end

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        else:
            with suppress(OSError):
                self.path.unlink()


def _punch(fd: int, length: int) -> bool:
    span = ctypes.c_int64(0), ctypes.c_int64(length)
    return bool(ctypes.CDLL(None).fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, *span) == 0)


@functools.cache
def _works_in_memory() -> bool:
    with suppress(AttributeError, OSError), open(os.memfd_create("ftsup-probe"), "wb", 0) as file:
        file.write(b"probe")
        return _punch(file.fileno(), 4096) and path_to_descriptor(file.fileno()) is not None
    return False
