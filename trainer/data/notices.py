"""Names the files that are left out, or read in a way that may not be meant."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ftsup.protocol.text import printable
from ftsup.trainer.data.kinds import CSV_SUFFIXES, Kind, kind_of, plain_suffix

LeftOut = dict[Path, str]
"""The reason for each file or folder."""

NO_TEXT = "holds no text"
NO_COLUMN = "no header names a column 'text'; `ftsup data prepare --field` names another"
_NAMES_IN_A_LINE = 10


def shown(name: Path | str) -> str:
    """As plain text on one line."""
    return printable(str(name).replace("\n", r"\n").replace("\x1b", r"\x1b"))


def left_out_notices(left_out: LeftOut, most: int | None = None) -> list[str]:
    """Grouped by reason, with up to `most` names for each."""
    return _by_reason("left out", left_out, most)


def table_notices(files: Iterable[Path], field: str = "text") -> list[str]:
    tables = [path for path in files if plain_suffix(path) in CSV_SUFFIXES]
    whole = [path for path in tables if kind_of(path, field) is Kind.TEXT]
    return _by_reason("read as plain text", dict.fromkeys(whole, NO_COLUMN), _NAMES_IN_A_LINE)


def _by_reason(verb: str, reasons: dict[Path, str], most: int | None) -> list[str]:
    groups = defaultdict(list)
    for path, reason in reasons.items():
        groups[reason].append(str(path))
    notices = []
    for reason, names in groups.items():
        if most and len(names) > most:
            names[most:] = [f"{len(names) - most:,} more"]
        for start in range(0, len(names), _NAMES_IN_A_LINE):
            line = ", ".join(names[start : start + _NAMES_IN_A_LINE])
            notices.append(shown(f"{verb} {line}: {reason}"))
    return notices
