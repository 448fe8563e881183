"""The bytes of an event log, however the file was saved: plain, gzipped or as UTF-16."""

import codecs
import contextlib
import io
import os
import stat
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ftsup.protocol.errors import UsageError
from ftsup.protocol.reading import retried

_GZIP = b"\x1f\x8b"
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_PIECE_BYTES = 1 << 16


class LogFile:
    """Random access to a log as UTF-8. A packed one is unpacked, only as far as it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cut_short = False
        """Whether unpacking stopped at damage."""
        self._checked = False
        self._pieces: Iterator[bytes] | None = None
        self._unpacked: IO[bytes] | None = None
        self._packed_bytes_read = 0

    @property
    def is_plain(self) -> bool:
        return self._unpacked is None

    def read(self, offset: int, size: int) -> bytes:
        try:
            if self._unpacked is None and (data := self._read_plain(offset, size)) is not None:
                return data
            assert self._unpacked is not None
            return self._read_unpacked(self._unpacked, offset, size)
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror or error}") from None

    @retried
    def _read_plain(self, offset: int, size: int) -> bytes | None:
        """None if the file turns out to be packed."""
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG((status := os.stat(self.path)).st_mode):
            raise UsageError(f"{self.path} is not a file; name a run or its events.jsonl")
        # Those who follow a log ask many times a second, mostly for a line or for nothing.
        size_there = min(size, max(status.st_size - offset, 0))
        if self._checked and not size_there:
            return b""
        fd = os.open(self.path, os.O_RDONLY)
        try:
            if not self._checked and self._begin(os.pread(fd, 2, 0)):
                return None
            return os.pread(fd, size_there, offset)
        finally:
            os.close(fd)

    def share_read(self, offset: int) -> float:
        """Roughly how much of the file lies before `offset`."""
        try:
            done = offset if self.is_plain else self._packed_bytes_read
            return min(done / max(self.path.stat().st_size, 1), 1.0)
        except OSError:
            return 1.0

    def _begin(self, magic: bytes) -> bool:
        self._checked = len(magic) == 2
        if magic != _GZIP and magic not in _UTF16:
            return False
        import tempfile

        self._unpacked = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self._unpacked.close)
        self._pieces = self._unpack(magic == _GZIP)
        return True

    def _read_unpacked(self, unpacked: IO[bytes], offset: int, size: int) -> bytes:
        length = unpacked.seek(0, os.SEEK_END)
        while self._pieces is not None and length < offset + size:
            piece = next(self._pieces, None)
            if piece is None:
                self._pieces = None
            else:
                length += unpacked.write(piece)
        unpacked.seek(offset)
        return unpacked.read(size)

    def _unpack(self, gzipped: bool) -> Iterator[bytes]:
        import gzip
        import zlib

        with self.path.open("rb") as file, contextlib.ExitStack() as stack:
            source: io.BufferedIOBase = file
            if gzipped:
                source = stack.enter_context(gzip.GzipFile(fileobj=file))
            try:
                piece = source.read1(_PIECE_BYTES)
                wide = piece.startswith(_UTF16)
                decoder = codecs.getincrementaldecoder("utf-16")("replace")
                while piece:
                    self._packed_bytes_read = file.tell()
                    yield decoder.decode(piece).encode(errors="replace") if wide else piece
                    piece = source.read1(_PIECE_BYTES)
            except (EOFError, zlib.error, gzip.BadGzipFile):
                self.cut_short = True
