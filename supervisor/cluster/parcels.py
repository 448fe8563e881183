"""What a courier asks of the depot, where hosts share no storage, and which files it may name."""

import re

import msgspec

from ftsup.protocol.manifest import is_plain_name

CHUNK_BYTES = 4 << 20

READABLE = re.compile(r"config\.toml|checkpoints/step-[0-9]+/[^/]+")
# Never a committed checkpoint, the log or the settings: those are the coordinator's alone.
WRITABLE = re.compile(r"checkpoints/\.unfinished-[^/]+/[^/]+|logs/(gen-[0-9]+/)?[^/]+")


class Read(msgspec.Struct, tag=True):
    """Answered with up to a chunk."""

    path: str
    offset: int


class Write(msgspec.Struct, tag=True):
    """The file then ends with `data`."""

    path: str
    offset: int
    data: bytes


class Call(msgspec.Struct, tag=True):
    """For whoever runs the depot."""

    data: bytes


Request = Read | Write | Call


class Answer(msgspec.Struct):
    data: bytes = b""
    problem: str | None = None


def is_among(allowed: re.Pattern[str], path: str) -> bool:
    return allowed.fullmatch(path) is not None and all(map(is_plain_name, path.split("/")))
