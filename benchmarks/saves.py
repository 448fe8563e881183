"""What a save and a crash cost as the state grows from 15 MB to 1.5 GB.

Each size is one launch under ftsup and one under torchrun. Within a launch, the ways to save take
turns with their yardsticks: a plain copy, and a plain write and fsync, by the same ranks.
"""

import sys
from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from benchmarks.bench import Bench, Table, Target, ranged, spread
from benchmarks.once import run_once, torchrun
from benchmarks.workloads.spans import SIZES, read_spans
from ftsup.protocol.eventlog import fold_log
from ftsup.protocol.rundir import RunDir

Result = dict[str, Any]
_TARGET_SIZE, _QUICK_SIZE = "1.5 GB", "150 MB"
_STALLS = {"sync": "dcp.save", "async": "dcp.async_save", "ours": "ftsup", "copy": "plain copy"}
_DURABLE = {
    "sync": "dcp.save",
    "async_usable": "dcp.async_save",
    "committed": "ftsup",
    "write": "plain write and fsync",
}
_RECOVERY = {"recovery": "crash to step done", "step": "a step"}
_COLOURS = {"dcp.save": "C3", "dcp.async_save": "C1", "ftsup": "C0", "crash to step done": "C0"}


def run(bench: Bench) -> Result:
    return {size: measure(bench, size) for size in ([_QUICK_SIZE] if bench.quick else SIZES)}


def measure(bench: Bench, size: str) -> Result:
    saves = 1 + bench.repeats
    spans: dict[str, list[float]] = {}
    for launcher in ("ftsup", "torchrun"):
        print(f"  {size} under {launcher}", file=sys.stderr, flush=True)
        with bench.folder() as folder:
            command = torchrun(bench.ranks)
            if launcher == "ftsup":
                command = ["ftsup", "run", f"--nproc-per-node={bench.ranks}", "--standby=hot"]
                command += [f"--device={bench.device}", f"--run-dir={folder / 'run'}"]
                command += ["--ckpt-every=1", "--keep=1"]
            run_once(command, "saving", launcher, folder, size, bench.device, saves, bench.repeats)
            spans |= read_spans(folder)
            if launcher == "ftsup":
                _check_recoveries(RunDir(folder / "run"), bench.repeats)
    of_saves = {name: taken for name, taken in spans.items() if name not in _RECOVERY}
    return {
        "bytes": 12 * SIZES[size].parameters,
        "first": {name: taken[0] for name, taken in of_saves.items()},
        "later": {name: spread(taken[1:saves]) for name, taken in of_saves.items()}
        | {name: spread(spans[name]) for name in _RECOVERY},
    }


def _check_recoveries(run: RunDir, crashes: int) -> None:
    sources = [incident.restored_from for incident in fold_log(run.events).incidents]
    if sources != ["memory"] * crashes:
        sys.exit(f"expected {crashes} recoveries from snapshots, and got {sources}")


def _ratio(found: Result, name: str, yardstick: str) -> float:
    return float(found["later"][name]["median"] / found["later"][yardstick]["median"])


def tables(result: Result) -> Iterator[Table]:
    def row(size: str, names: dict[str, str], unit: str, digits: int) -> list[str]:
        later, scale = result[size]["later"], 1000 if unit == "ms" else 1
        return [size, *(ranged(later[name], unit, digits, scale) for name in names)]

    stalls = _STALLS | {"peer_copy": "plain copy, under torchrun"}
    yield Table(
        "Training stall per save",
        ["State", *stalls.values(), "ftsup / copy"],
        [
            [*row(size, stalls, "ms", 1), f"{_ratio(found, 'ours', 'copy'):.2f}"]
            for size, found in result.items()
        ],
    )
    yield Table(
        "From the start of a save until it is usable",
        ["State", *_DURABLE.values(), "ftsup / write"],
        [
            [*row(size, _DURABLE, "s", 2), f"{_ratio(found, 'committed', 'write'):.2f}"]
            for size, found in result.items()
        ],
    )
    firsts = {name: f"{_STALLS[name]}: stall" for name in ("sync", "async", "ours")}
    firsts |= {name: f"{_DURABLE[name]}: usable" for name in ("async_usable", "committed")}
    yield Table(
        "The first save",
        ["State", *firsts.values()],
        [
            [size, *(f"{found['first'][name]:.3f} s" for name in firsts)]
            for size, found in result.items()
        ],
    )
    yield Table(
        "A crash, with a hot standby",
        ["State", *_RECOVERY.values()],
        [row(size, _RECOVERY, "s", 2) for size in result],
    )


def targets(result: Result) -> Iterator[Target]:
    if (found := result.get(_TARGET_SIZE)) is None:
        return
    to_copy, to_dcp = _ratio(found, "ours", "copy"), _ratio(found, "ours", "sync")
    yield Target(
        "T8",
        f"{_TARGET_SIZE}: training stall per save",
        "at most 1.3 × a plain copy, and 0.2 × dcp.save",
        f"{to_copy:.2f} ×, and {to_dcp:.2f} ×",
        to_copy <= 1.3 and to_dcp <= 0.2,
    )
    to_write = _ratio(found, "committed", "write")
    yield Target(
        "T9",
        f"{_TARGET_SIZE}: snapshot to committed",
        "at most 1.5 × a plain write and fsync",
        f"{to_write:.2f} ×",
        to_write <= 1.5,
    )


def plot(result: Result, figure: Figure) -> None:
    panels = {"Stall per save": _STALLS, "Until usable": _DURABLE, "Recovery": _RECOVERY}
    sizes = [found["bytes"] for found in result.values()]
    for axes, (title, names) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name, label in names.items():
            middle, low, high = (
                [found["later"][name][key] for found in result.values()]
                for key in ("median", "min", "max")
            )
            colour = _COLOURS.get(label, "grey")
            axes.plot(sizes, middle, "o-" if label in _COLOURS else "--", c=colour, label=label)
            axes.vlines(sizes, low, high, colors=colour)
        axes.set(title=title, xscale="log", yscale="log", xlabel="state", ylabel="seconds")
        axes.set_xticks(sizes, list(result))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
