"""A checkpoint's file as it is written: hashed on the way, and sent on to the disk at once."""

import ctypes
from typing import IO, Any, cast

import torch
import xxhash

from ftsup.protocol.manifest import FileRecord
from ftsup.trainer.state.frames import bytes_of, frame_of

# Still in the cache for the second of hashing and writing.
_BLOCK_BYTES = 2 << 20
_WRITEBACK_BYTES = 16 << 20
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)


class HashedFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._hash, self.size = file, xxhash.xxh3_128(), 0
        self._sent = 0

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _BLOCK_BYTES):
            block = view[start : start + _BLOCK_BYTES]
            self._hash.update(block)
            self.size += self._file.write(block)
            if self.size - self._sent >= _WRITEBACK_BYTES:
                self._start_writeback()
        return len(view)

    def _start_writeback(self) -> None:
        """Else the disk would idle until the commit. Only a hint: that fsync reports any error."""
        if _sync_file_range is not None:
            span = ctypes.c_int64(self._sent), ctypes.c_int64(self.size - self._sent)
            _sync_file_range(self._file.fileno(), *span, _SYNC_FILE_RANGE_WRITE)
        self._sent = self.size

    def flush(self) -> None:
        """Blobs are small and many; the file is flushed when it is closed."""

    def save(self, value: Any) -> tuple[int, int]:
        """Append a `torch.save` blob. Returns its position and length."""
        position = self.size
        try:
            torch.save(value, cast(IO[bytes], self))
        except RuntimeError as error:
            # torch hides a full disk behind an error of its own.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        return position, self.size - position

    def save_tensor(self, tensor: torch.Tensor) -> tuple[int, int]:
        frame = frame_of(tensor.dtype, tuple(tensor.shape))
        if frame is None:
            # `torch.save` writes a view's whole storage.
            return self.save(tensor.detach().cpu().clone(memory_format=torch.contiguous_format))
        position = self.size
        return position, self.write(frame.head) + self.write(bytes_of(tensor)) + self.write(
            frame.tail
        )

    def record(self) -> FileRecord:
        return FileRecord(self.size, self._hash.hexdigest())
