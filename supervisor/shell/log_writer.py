"""Appends output to a log of bounded size. On a full disk the output waits in memory."""

import os
from contextlib import suppress
from pathlib import Path

from ftsup.protocol.output import left_out, older_log

_WAITING_BYTES = 8 << 20
_ROTATED = b"[ftsup: the oldest output has been deleted; see the setting max_log_mb]\n"


class LogWriter:
    def __init__(self, path: Path, limit_bytes: int | None = None) -> None:
        """Half of the limit is for the file, and half for the older one beside it."""
        self._path, self._limit_bytes = path, limit_bytes
        self._waiting = bytearray()
        self._dropped = 0
        self._exists = False

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting or self._dropped) or not self._exists

    def write(self, data: bytes) -> None:
        if self._dropped or len(self._waiting) > _WAITING_BYTES:
            self._dropped += len(data)
        else:
            self._waiting += data
        self.flush()

    def flush(self) -> None:
        with suppress(OSError):
            while self.is_behind:
                self._append()
                if self._dropped:
                    self._waiting += left_out(self._dropped, "the log could not be written")
                    self._dropped = 0

    def _append(self) -> None:
        try:
            size = self._path.stat().st_size
        except FileNotFoundError:
            size = 0
            self._path.parent.mkdir(parents=True, exist_ok=True)
        if size and self._limit_bytes and size + len(self._waiting) > self._limit_bytes // 2:
            loses_some = (older := older_log(self._path)).exists()
            self._path.replace(older)
            self._waiting[:0] = _ROTATED if loses_some else b""
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            self._exists = True
            while self._waiting:
                del self._waiting[: os.write(fd, self._waiting)]
        finally:
            os.close(fd)
