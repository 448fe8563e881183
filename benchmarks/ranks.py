"""Recovery time and the supervisor's load at 2, 4, 8 and 16 real ranks."""

from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from benchmarks.bench import Bench, Table, ranged, spread, spreads
from benchmarks.stage import job_for, perform

SIZES = (2, 4, 8, 16)
_FIRST_CRASH, _STEPS_BETWEEN = 60, 20


def _measure(bench: Bench, ranks: int) -> dict[str, Any]:
    """The crashes share one run, since starting many ranks on few cores takes long."""
    faults = tuple(("crash", _FIRST_CRASH + _STEPS_BETWEEN * n) for n in range(bench.repeats))
    job = job_for(bench, "ftsup", bench.strategies[0], faults[-1][1] + 2, faults=faults)
    trace = perform(bench, job.but(ranks=ranks))
    trace.require_restarts(len(faults))
    settled = range(_FIRST_CRASH - 20, _FIRST_CRASH - 1)
    steps_s = [trace.finished_at(step + 1) - trace.finished_at(step) for step in settled]
    load = trace.launcher_load(*map(trace.finished_at, (settled.start, settled.stop)))
    recoveries = spreads([trace.recovery(*fault) for fault in faults])
    return {"ranks": ranks, **recoveries, "step_s": spread(steps_s), **load}


def run(bench: Bench) -> dict[str, Any]:
    sizes = [size for size in SIZES if bench.device == "cpu" or size <= bench.ranks]
    return {"rows": [_measure(bench, size) for size in (sizes[:1] if bench.quick else sizes)]}


def tables(result: dict[str, Any]) -> Iterator[Table]:
    rows = [
        [
            str(row["ranks"]),
            f"{row['step_s']['median']:.3f} s",
            ranged(row["recover_s"], "s"),
            f"{row['recover_s']['median'] / row['step_s']['median']:.1f}",
            f"{row['core_share']:.1%}",
            f"{row['memory_bytes'] / 1e6:.0f} MB",
        ]
        for row in result["rows"]
    ]
    columns = ["Ranks", "Step", "Recovery", "In steps", "Supervisor, of a core", "Its memory"]
    yield Table("A crash with a hot standby, at the same global batch", columns, rows)


def plot(result: dict[str, Any], figure: Figure) -> None:
    axes, sizes = figure.subplots(), [row["ranks"] for row in result["rows"]]
    for key, label in (("recover_s", "recovery"), ("step_s", "step")):
        axes.plot(sizes, [row[key]["median"] for row in result["rows"]], "o-", label=label)
    axes.set(xlabel="ranks", ylabel="seconds", xticks=sizes, ylim=(0, None))
    axes.legend()
