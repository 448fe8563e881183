"""Tells what a data file is from its first bytes."""

import codecs
import re
import stat
import zlib
from contextlib import suppress
from enum import Enum
from pathlib import Path

from ftsup.protocol.errors import UsageError

LLMC_GPT2_MAGIC = 20240520
LLMC_LLAMA3_MAGIC = 20240801
SHARD_SUFFIXES = {".bin", ".npy"}
JSONL_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TEXT_SUFFIXES = {".txt", ".text", ".md", ".rst", *JSONL_SUFFIXES}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
GZIP_MAGIC = b"\x1f\x8b\x08"
HEAD_BYTES = 1 << 14

_UNREADABLE = {
    b"PK\x03\x04": "a zip archive (or a .npz, .pt or .docx file); unpack it, or save it as text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\xfd7zXZ\x00": "compressed with xz; unpack it first",
    b"BZh91AY&SY": "compressed with bzip2; unpack it first",
    b"%PDF-": "a PDF; save its text as a .txt file",
    b"\x89PNG\r\n": "an image; give text or token shards",
    b"\xff\xd8\xff": "an image; give text or token shards",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull` to fetch it",
    LLMC_GPT2_MAGIC.to_bytes(4, "big"): "a big-endian llm.c shard; write it little-endian",
}
# Token ids are full of these bytes, and no text has them.
_CONTROL = re.compile(rb"[\x00-\x06]")

_WIDE_ASCII = re.compile(rb"\x00?(?:[\t\n\r -~]\x00){24}")
_RECORD = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')


class Kind(Enum):
    LLMC = "an llm.c shard"
    BARE = "a bare uint16 shard"
    NPY = "a NumPy shard"
    TEXT = "text"
    JSONL = "JSON Lines"
    PARQUET = "Parquet"

    @property
    def is_shard(self) -> bool:
        return self in (Kind.LLMC, Kind.BARE, Kind.NPY)


def suffix_of(path: Path) -> str:
    """In lower case, and looking through `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_head(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UsageError(f"{path} is not a regular file; save the data to one first")
        with path.open("rb") as file:
            return file.read(HEAD_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def marked_kind(head: bytes) -> Kind | None:
    """The kind that a file declares by a magic number."""
    if int.from_bytes(head[:4], "little") in (LLMC_GPT2_MAGIC, LLMC_LLAMA3_MAGIC):
        return Kind.LLMC
    if head.startswith(b"\x93NUMPY"):
        return Kind.NPY
    return Kind.PARQUET if head.startswith(b"PAR1\x15") else None


def kind_of(path: Path) -> Kind:
    """The content decides. The name only settles what the content leaves open."""
    head, suffix = read_head(path), suffix_of(path)
    if kind := marked_kind(head):
        return kind
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise UsageError(f"{path} is {what}")
    if suffix in SHARD_SUFFIXES:
        if head.startswith(GZIP_MAGIC) and path.suffix.lower() == ".gz":
            raise UsageError(f"{path} is compressed, and shards are memory-mapped; gunzip it")
        if not head:
            raise UsageError(f"{path} is empty; download or prepare it again, or remove it")
        if head.isascii() and not _CONTROL.search(head) and len(head) >= 8:
            raise UsageError(
                f"{path} holds text, not tokens: it begins {head[:40].decode()!r}. If a download "
                "failed, repeat it; to train on the text, give the file a name that ends in .txt"
            )
        return Kind.BARE
    if suffix == ".parquet":
        return Kind.PARQUET
    if suffix in JSONL_SUFFIXES:
        return Kind.JSONL
    if suffix in TEXT_SUFFIXES:
        return Kind.TEXT
    if head.startswith(GZIP_MAGIC):
        with suppress(zlib.error):
            head = zlib.decompressobj(31).decompress(head, HEAD_BYTES)
    elif _CONTROL.search(head) and not head.startswith(tuple(BYTE_ORDER_MARKS)):
        # Text in UTF-16 with no mark is called text here, to be refused with that cause.
        return Kind.TEXT if _WIDE_ASCII.match(head) else Kind.BARE
    return Kind.JSONL if _RECORD.match(head.decode(encoding_of(head), "replace")) else Kind.TEXT


def encoding_of(head: bytes) -> str:
    return next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), "utf-8")
