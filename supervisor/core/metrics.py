"""Makes one value for each name out of what the ranks logged."""

import math
from collections import defaultdict
from collections.abc import Iterable

from ftsup.protocol.messages import Logged, Partial, StepDone

MAX_METRICS = 64

RankReports = Iterable[tuple[int, StepDone | Logged]]


def combine(reports: RankReports) -> tuple[dict[str, float | None], list[str]]:
    """The values, and the names of DTensors that lack some rank's part."""
    values: dict[str, dict[int, float]] = defaultdict(dict)
    partial: dict[str, Partial] = {}
    for rank, report in reports:
        partial |= report.partial
        for name, value in report.metrics.items():
            values[name][rank] = value
    metrics: dict[str, float | None] = {}
    incomplete = []
    for name in sorted(values, key=lambda name: (name != "loss", name))[:MAX_METRICS]:
        if name in partial and len(values[name]) < partial[name].ranks:
            incomplete.append(name)
        else:
            metrics[name[:100]] = _reduce(list(values[name].values()), partial.get(name))
    return metrics, incomplete


def _reduce(numbers: list[float], partial: Partial | None) -> float | None:
    if not all(map(math.isfinite, numbers)):
        return None
    if partial is not None and partial.reduce != "mean":
        return max(numbers) if partial.reduce == "max" else min(numbers)
    # An exact sum, so the result does not depend on the order in which reports came.
    equal = min(numbers) == max(numbers)
    mean = numbers[0] if equal else math.fsum(number / len(numbers) for number in numbers)
    if partial is None or partial.root == 1:
        return mean
    try:
        return math.pow(mean, 1 / partial.root)
    except (ValueError, OverflowError):
        return None
