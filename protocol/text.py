"""Text from users and ranks: reading it as people save it, and showing it as plain text."""

import codecs
import re
from collections.abc import Iterable

_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*m")
# Control characters but tab and newline, direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with colour codes dropped and every other terminal control spelled out."""
    return escaped(_COLOUR_CODES.sub("", text).replace("\r\n", "\n"))


def escaped(text: str) -> str:
    """For names, which must stay apart: colour codes are spelled out too."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 with its byte order mark. Raises UnicodeDecodeError."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    return data.decode("utf-8-sig")


def clip(text: str, limit: int) -> str:
    """Valid UTF-8 of at most `limit` characters; the end of a traceback matters most."""
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= limit:
        return text
    head = limit // 4
    return f"{text[:head]} … {text[head + 3 - limit :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def count_incidents(kinds: Iterable[str]) -> str:
    """A resize is logged as an incident, and is counted apart."""
    resizes = [kind == "resize" for kind in kinds]
    text = count(resizes.count(False), "incident")
    return f"{text}, {count(sum(resizes), 'resize')}" if any(resizes) else text


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, `ranks 0, 1 and 3`, or a count where a list would be too long to read."""
    names = [str(rank) for rank in sorted(ranks)]
    if len(names) == 1:
        return f"rank {names[0]}"
    if not names or len(names) > 8:
        return count(len(names), "rank")
    return f"ranks {', '.join(names[:-1])} and {names[-1]}"
