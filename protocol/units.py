"""Durations and sizes, as people write and read them."""

import re

from ftsup.protocol.errors import UsageError

_UNIT_S = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_PART = r"(\d{1,12}(?:\.\d*)?|\.\d+)\s*(ms|min|s|m|h|d)\s*"


def parse_duration(text: str, setting: str = "a duration") -> float:
    """Seconds in `30s`, `5m` or `1h30m`. `setting` names the value in the error."""
    spelled = text.strip().lower()
    if len(spelled) > 64 or not re.fullmatch(f"(?:{_PART})+", spelled):
        raise UsageError(f"{setting} needs a number and a unit, as in 30s, 5m or 24h; got {text!r}")
    seconds = sum(float(number) * _UNIT_S[unit] for number, unit in re.findall(_PART, spelled))
    if seconds <= 0:
        raise UsageError(f"{setting} must be longer than zero; got {text!r}")
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.2f} s"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    if seconds < 172800:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} d"


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
