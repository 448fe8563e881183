"""The line that shows how far a trial has come."""

import math
import time

from rich.text import Text

from ftsup.protocol.fold import RunState
from ftsup.protocol.text import printable

_BAR_CELLS = 24


def progress_line(state: RunState, label: str, began: float, most_steps: int) -> Text:
    total = min(state.total_steps or most_steps, most_steps)
    done = min(state.step * _BAR_CELLS // total, _BAR_CELLS)
    doing, style = _activity(state)
    parts = []
    if state.reports_steps:
        parts.append(f"step {state.step}/{total}")
    if state.losses.values and math.isfinite(loss := state.losses.values[-1]):
        parts.append(f"loss {loss:.4f}")
    if not state.step_ends:
        doing = f"{doing}, {time.monotonic() - began:.0f} s"
    return Text.assemble(
        label,
        ("━" * done, "green"),
        ("─" * (_BAR_CELLS - done), "dim"),
        "".join(f"  {part}" for part in parts),
        (f"  {doing}", style),
    )


def _activity(state: RunState) -> tuple[str, str]:
    if state.undetected is not None:
        return "no progress", "yellow"
    if state.recovering is not None:
        return "recovering", "yellow"
    if state.phase is not None:
        name = state.phase.name
        return "waiting for the standby" if name == "drill" else printable(name), "dim"
    return state.activity, "dim"
