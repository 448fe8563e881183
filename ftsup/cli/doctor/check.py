"""One line of the doctor's findings."""

from typing import Literal

import msgspec

Level = Literal["ok", "warn", "fail"]


class Check(msgspec.Struct):
    name: str
    level: Level
    """`fail` is for what would stop the run."""
    text: str
