"""Token shards on disk: llm.c's `.bin`, nanoGPT's bare `.bin`, and `.npy`."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ftsup.protocol.errors import UsageError
from ftsup.trainer.data.kinds import LLMC_GPT2_MAGIC, LLMC_LLAMA3_MAGIC, Kind, read_head
from ftsup.trainer.data.stream import Tokens

LLMC_HEADER_BYTES = 1024
_LLMC_FIELDS = struct.Struct("<iii")  # magic, version, token count
_LLMC_TYPES = {(LLMC_GPT2_MAGIC, 1): "<u2", (LLMC_LLAMA3_MAGIC, 7): "<u4"}
_AGAIN = "download or prepare it again"


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype[Any]
    offset: int
    count: int

    @property
    def name(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        return self.count

    def tokens(self) -> Tokens:
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.count,)))
        except (FileNotFoundError, ValueError):
            raise UsageError(f"{self.path} was removed or cut short; put it back") from None


def open_shard(path: Path, kind: Kind) -> Shard:
    """Reads the header, and checks the file's size against it."""
    size = os.path.getsize(path)
    if kind is Kind.LLMC:
        shard = _llmc(path, size)
    elif kind is Kind.NPY:
        shard = _npy(path)
    elif size % 2:
        raise UsageError(
            f"{path} is truncated, or is no token shard: it has no header, and {size:,} bytes "
            f"are not a whole number of 16-bit tokens; {_AGAIN}"
        )
    else:
        shard = Shard(path, np.dtype("<u2"), 0, size // 2)
    expected = shard.offset + shard.count * shard.dtype.itemsize
    if size != expected:
        raise UsageError(
            f"{path} is {'truncated' if size < expected else 'damaged'}: its header promises "
            f"{shard.count:,} tokens in {expected:,} bytes, and it has {size:,}; {_AGAIN}"
        )
    return shard


def llmc_header(count: int) -> bytes:
    return _LLMC_FIELDS.pack(LLMC_GPT2_MAGIC, 1, count).ljust(LLMC_HEADER_BYTES, b"\0")


def _llmc(path: Path, size: int) -> Shard:
    if size < LLMC_HEADER_BYTES:
        raise UsageError(f"{path} is truncated: it ends inside its header; {_AGAIN}")
    magic, version, count = _LLMC_FIELDS.unpack_from(read_head(path))
    if (magic, version) not in _LLMC_TYPES:
        raise UsageError(f"{path} is an llm.c shard of unknown version {version}; {_AGAIN}")
    return Shard(path, np.dtype(_LLMC_TYPES[magic, version]), LLMC_HEADER_BYTES, count)


def _npy(path: Path) -> Shard:
    npy = np.lib.format
    with path.open("rb") as file:
        try:
            old = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
            shape, by_column, dtype = read(file)
        except Exception:  # NumPy parses the header as Python, with many kinds of error.
            raise UsageError(f"{path} is truncated or damaged in its header; {_AGAIN}") from None
        if dtype.kind not in "iu" or not shape or (by_column and len(shape) > 1):
            raise UsageError(
                f"{path} holds {dtype} values of shape {shape}, not token ids; save it as a flat "
                "array of integers"
            )
        return Shard(path, dtype, file.tell(), int(np.prod(shape)))
