"""An incident's phases as bars, each starting where the last one ended."""

import math

from rich.text import Text

from ftsup.protocol.fold import Incident
from ftsup.tui import words
from ftsup.tui.theme import Palette

PHASES = ("detect", "restart", "restore", "redo")
_LABEL_WIDTH, _FIGURE_WIDTH = 8, 9
# Redone steps are the ones that survive, so they have the colour of productive time.
_BUCKETS = {"redo": "productive", "work": "productive", "waiting": "detect"}

Parts = list[tuple[str, float]]


def bucket_of(part: str) -> str:
    return _BUCKETS.get(part, part)


def parts_of(incident: Incident, now: float) -> Parts:
    """A recovery's phases. A straggler gets a step's work and the wait that it adds."""
    if incident.opened.action != "warn":
        # A resize is planned, so there is nothing to detect.
        return incident.phases(now)[incident.opened.is_resize :]
    added_s, step_s = incident.opened.cost_per_step_s, incident.step_time_s
    if added_s is None or step_s is None or not 0 < added_s < step_s:
        return []
    return [("work", step_s - added_s), ("waiting", added_s)]


def draw(incident: Incident, now: float, width: int, palette: Palette) -> list[Text]:
    parts = parts_of(incident, now)
    over = incident.recovered_t is not None or incident.abandoned_t is not None
    if not incident.timed:
        label = Text("restart".ljust(_LABEL_WIDTH), palette.muted)
        unknown = Text.assemble(label, "unknown".rjust(width - _LABEL_WIDTH))
        return [*_rows(parts, math.inf, width, palette), unknown]
    if over or incident.opened.action != "restart":
        return _rows(parts, 0.0, width, palette)
    return draw_unfinished(parts, incident.step_time_s, width, palette)


def draw_unfinished(parts: Parts, step_s: float | None, width: int, palette: Palette) -> list[Text]:
    # Scaled to the time so far, the bars would always be full and never seem to move.
    rows = _rows(parts, max(step_s or 0.0, 0.5), width, palette)
    return rows + [Text(name, palette.faint) for name in PHASES[PHASES.index(parts[-1][0]) + 1 :]]


def _rows(parts: Parts, to_come_s: float, width: int, palette: Palette) -> list[Text]:
    room = max(width - _LABEL_WIDTH - _FIGURE_WIDTH, len(parts))
    total_s = max(sum(seconds for _, seconds in parts) + to_come_s, 1e-9)
    rows, start, elapsed_s = [], 0, 0.0
    for index, (name, seconds) in enumerate(parts):
        elapsed_s += seconds
        # Every part gets a cell, however short it was.
        end = max(round(elapsed_s / total_s * room), start + 1)
        end = min(end, room - (len(parts) - 1 - index))
        row = Text.assemble(
            (name.ljust(_LABEL_WIDTH), palette.muted),
            ("·" * start, palette.faint),
            ("█" * (end - start), palette.buckets[bucket_of(name)]),
            ("·" * (room - end), palette.faint),
            words.phase_duration(name, seconds).rjust(_FIGURE_WIDTH),
        )
        rows.append(row)
        start = end
    return rows
