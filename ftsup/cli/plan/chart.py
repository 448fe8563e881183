"""Waste against the checkpoint interval, in characters. Its curves differ by mark, not colour."""

import math

import plotext

from ftsup.protocol.units import format_duration
from ftsup.supervisor.planning.forecast import CurvePoint
from ftsup.tui import curves

_HEIGHT = 15
_NARROWEST = 40
_COLUMNS_PER_LABEL = 9
_ROUND_TIMES_S = {
    **{1e-3 * count: f"{count} ms" for count in (1, 3, 10, 30, 100, 300)},
    **{1.0 * count: f"{count} s" for count in (1, 3, 10, 30)},
    **{60.0 * count: f"{count} min" for count in (1, 3, 10, 30)},
    **{3600.0 * count: f"{count} h" for count in (1, 3, 10)},
    **{86400.0 * count: f"{count} d" for count in (1, 3, 10, 30, 100)},
}


def chart(curve: list[CurvePoint], width: int, unicode: bool) -> str:
    width = max(width, _NARROWEST)
    plain_mark, snapshot_mark = ("•", "+") if unicode else ("o", "+")
    across = [math.log10(point.interval_s) for point in curve]
    plain = [100 * point.waste_without_snapshots for point in curve]
    with_snapshots = [100 * point.waste_with_snapshots for point in curve]
    # The steep ends would press the minimum, which is what matters, flat against the axis.
    top = min(max(4 * min(plain), 2 * min(with_snapshots), 1e-3), 100.0)
    plotext.clear_figure()
    plotext.limit_size(False, False)
    plotext.plotsize(width, _HEIGHT)
    plotext.frame(unicode)
    plotext.xlim(across[0], across[-1])
    plotext.ylim(0, top)
    plotext.xticks(*_time_ticks(across[0], across[-1], width))
    up = curves.ticks(0, top, 6)
    plotext.yticks(up, [f"{value:.3g}%" for value in up])
    plotext.plot(across, with_snapshots, marker=snapshot_mark)
    plotext.plot(across, plain, marker=plain_mark)
    title = f"Waste by interval: {plain_mark} checkpoints only, {snapshot_mark} with snapshots"
    lines = plotext.uncolorize(plotext.build()).splitlines()
    return "\n".join([title, *(line.rstrip() for line in lines)])


def _time_ticks(first: float, last: float, width: int) -> tuple[list[float], list[str]]:
    ticks: dict[float, str] = {}
    gap = (last - first) * _COLUMNS_PER_LABEL / (width - _COLUMNS_PER_LABEL)
    for seconds, label in _ROUND_TIMES_S.items():
        if max([first, *(tick + gap for tick in ticks)]) <= math.log10(seconds) <= last:
            ticks[math.log10(seconds)] = label
    if len(ticks) < 2:
        ticks = {end: format_duration(10**end) for end in (first, last)}
    return list(ticks), list(ticks.values())
