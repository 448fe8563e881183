"""Decompresses a file as it is read."""

import gzip
import io
import lzma
import re
from pathlib import Path
from typing import IO, Any

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lzma", ".lz4", ".br")
# pzstd begins its files with a skippable frame.
MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[P-_]\*M\x18)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<lz4>\x04\"M\x18)"
)
_WITHOUT_MAGIC = {".br": "brotli", ".lzma": "xz"}


def codec_of(path: Path, head: bytes) -> str | None:
    found = MAGIC.match(head)
    return found.lastgroup if found else _WITHOUT_MAGIC.get(path.suffix.lower())


def plain_name(path: Path) -> Path:
    """Without a suffix that marks compression."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path


def decompressed(raw: IO[bytes], codec: str) -> Any:
    if codec == "gzip":
        return gzip.GzipFile(fileobj=raw, mode="rb")
    if codec == "xz":
        file: Any = lzma.LZMAFile(raw)  # noqa: SIM115
        # By default a damaged stream after the first is taken for the end of the file.
        file._buffer.raw._trailing_error = ()
        return file
    import pyarrow  # For bzip2 too, since Python's own reader has that same default.

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, codec))
