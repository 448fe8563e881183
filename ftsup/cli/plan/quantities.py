"""Reads the quantities that `ftsup plan` takes. Each function is given the text and the option."""

import re

from ftsup.protocol.errors import UsageError
from ftsup.protocol.units import parse_duration

_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})\s*"
_SIZE = _NUMBER + r"([kKMGTP]i?|)"
_MOST_GPUS = 10**9
_SHORTEST_S = 1e-6


def gpu_count(text: str, option: str) -> float:
    if not 1 <= int(text) <= _MOST_GPUS:
        raise UsageError(f"{option} must be from 1 to {_MOST_GPUS:,}; got {text}")
    return int(text)


def duration(text: str, option: str) -> float:
    seconds = parse_duration(text, option)
    if seconds < _SHORTEST_S:
        raise UsageError(f"{option} must be at least 0.001ms; got {text!r}")
    return seconds


def share(text: str, option: str) -> float:
    if match := re.fullmatch(_NUMBER + "(%?)", text.strip()):
        value = float(match[1]) / (100 if match[2] else 1)
        if value <= 1:
            return value
    raise UsageError(f"{option} needs a share from 0% to 100%, as in 40% or 0.4; got {text!r}")


def size(text: str, option: str) -> float:
    match = re.fullmatch(_SIZE + "B", text.strip())
    if not match or not float(match[1]):
        raise UsageError(
            f"{option} needs a size above zero with a unit, as in 1.5GB or 2TiB; got {text!r}"
        )
    return _scaled(match)


def rate(text: str, option: str) -> float:
    """`Gb/s` is refused: people write it for bits and for bytes."""
    match = re.fullmatch(_SIZE + "(B/s|bit/s|bps)", text.strip())
    if not match or not float(match[1]):
        raise UsageError(
            f"{option} needs a rate above zero with a unit, as in 10GB/s or 100Gbit/s; got {text!r}"
        )
    return _scaled(match) / (1 if match[3] == "B/s" else 8)


def _scaled(match: re.Match[str]) -> float:
    prefix = match[2].upper()
    base = 1024.0 if prefix.endswith("I") else 1000.0
    return float(match[1]) * float(base ** " KMGTP".index(prefix[:1]))
