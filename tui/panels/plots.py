"""Loss and step time against the step. Redone steps appear once."""

import time
from array import array
from collections import defaultdict

from rich.text import Text
from textual.color import Color
from textual_plotext.plot import Plot as Figure

from ftsup.protocol.fold import RunState
from ftsup.tui import curves, words
from ftsup.tui.panels.base import Panel, View
from ftsup.tui.theme import Palette

# Plotting costs more than the rest of the screen, and one more step hardly changes the picture.
REDRAW_S = 0.5


class Plot(Panel):
    is_time = False

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._drawn: tuple[object, ...] = ()
        self._drawn_at = 0.0
        self.behind = False
        """Whether it has put off showing the latest steps."""
        self.off_scale: float | None = None

    def values(self, run: RunState) -> "array[float]":
        raise NotImplementedError

    def label(self, value: float) -> str:
        return words.number(value)

    def hurry(self) -> None:
        self._drawn_at = 0.0

    def draw(self, view: View, width: int, height: int) -> list[Text]:
        run, palette = view.frame.run, view.palette
        last_end = run.step_ends[-1] if run.step_ends else None
        wanted = (last_end, run.step, len(run.incidents), width, height, palette.background)
        only_steps = wanted[2:] == self._drawn[2:]
        self.behind = wanted != self._drawn
        if not self.behind or (only_steps and time.monotonic() < self._drawn_at + REDRAW_S):
            return self.lines
        self._drawn, self._drawn_at, self.behind = wanted, time.monotonic(), False
        steps, values = curves.thin(run.losses.steps, self.values(run), width)
        if not steps or width < 12 or height < 3:
            return [Text("" if steps else "Nothing logged yet", palette.muted)]
        self.off_scale = None
        if self.is_time:
            slowest, (values, was_cut) = max(values), curves.tame(values)
            self.off_scale = slowest if was_cut else None
        return self._plot(run, steps, values, width, height, palette)

    def _plot(
        self,
        run: RunState,
        steps: list[int],
        values: list[float],
        width: int,
        height: int,
        palette: Palette,
    ) -> list[Text]:
        figure = Figure()
        # Else plotext shrinks the plot to what it takes for the size of the terminal.
        figure._limit_size(False, False)  # type: ignore[attr-defined]
        figure.plotsize(width, height)
        figure.theme("clear")
        figure.frame(False)
        figure.ticks_color(Color.parse(palette.muted).rgb)
        low, high = curves.limits(values, self.is_time)
        first, last = curves.step_limits(steps)
        figure.xlim(first, last)
        figure.ylim(low, high)
        across = curves.ticks(first, last, width // 9, whole=True)
        figure.xticks(across, [curves.step_label(step) for step in across])
        up = curves.ticks(low, high, max(height // 2, 3))
        figure.yticks(up, [f"{self.label(value)} " for value in up])
        figure.plot(steps, values, marker="braille", color=Color.parse(palette.accent).rgb)
        marks = defaultdict(list)
        for incident in run.incidents:
            if incident.step is not None and first <= incident.step <= last:
                marks[words.mark(incident.opened)].append(incident.step)
        for (symbol, level), at in marks.items():
            colour = Color.parse(palette.level(level)).rgb
            figure.scatter(at, [high] * len(at), marker=symbol, color=colour)
        return list(Text.from_ansi(figure.build()).split())


class LossPlot(Plot):
    def values(self, run: RunState) -> "array[float]":
        return run.losses.values

    def draw(self, view: View, width: int, height: int) -> list[Text]:
        palette, metrics = view.palette, view.frame.run.latest_metrics
        others = [(name, value) for name, value in metrics.items() if name != "loss"][:6]
        notes = "".join(f"  {words.one_line(name, 30)} {words.number(v)}" for name, v in others)
        loss = f"  {words.number(view.frame.summary.loss)}"
        self.set_title("Loss", (loss, palette.text), (notes if width > 60 else "", palette.muted))
        return super().draw(view, width, height)


class StepTimePlot(Plot):
    is_time = True

    def values(self, run: RunState) -> "array[float]":
        return run.step_times

    def label(self, value: float) -> str:
        return words.duration(value) if value else "0"

    def draw(self, view: View, width: int, height: int) -> list[Text]:
        lines, palette = super().draw(view, width, height), view.palette
        median = f"  median {words.duration(view.frame.summary.step_time_s)}"
        note = f"  slowest {words.duration(self.off_scale)}, off scale" if self.off_scale else ""
        self.set_title("Step time", (median, palette.text), (note, palette.muted))
        return lines
