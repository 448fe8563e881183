"""A crash every 15 s for 5 minutes, each at whatever moment the clock says (T7)."""

from collections.abc import Iterator
from typing import Any

from benchmarks.bench import STRATEGY_NAMES, Bench, Table, Target, ranged, spreads
from benchmarks.stage import job_for, perform, perform_in_turns

CRASH_EVERY_S = 15.0
# The undisturbed run only has to give the speed of a step, so it gets a sixth of the time.
_CALM_SHARE = 6
_SETTLED_STEP = 30


def _measure(bench: Bench, strategy: str, steps: int) -> dict[str, float]:
    job = job_for(bench, "ftsup", strategy, steps)
    calm_job = job.but(steps=_SETTLED_STEP + steps // _CALM_SHARE)
    jobs = {"calm": calm_job, "storm": job.but(crash_every_s=CRASH_EVERY_S)}
    calm, storm = perform_in_turns(bench, jobs).values()
    calm.require_restarts(0)
    # A crash that comes after the last step restarts nothing.
    crashes = sum(t < storm.finished_at(steps - 1) for t in storm.crashes)
    storm.require_restarts(crashes)
    undisturbed_s = calm.training_s + (steps - calm_job.steps) * calm.mean_step_s(_SETTLED_STEP)
    return {
        "training_s": storm.training_s,
        "crashes": crashes,
        "redone": storm.steps_redone,
        "ratio": undisturbed_s / storm.training_s,
        "crash_s": (storm.training_s - undisturbed_s) / max(crashes, 1),
    }


def run(bench: Bench) -> dict[str, Any]:
    def steps_for(strategy: str) -> int:
        step_s = perform(bench, job_for(bench, "torchrun", strategy, 30)).step_s
        return max(round((30 if bench.quick else 285) / step_s), 2 * _SETTLED_STEP)

    steps = {strategy: steps_for(strategy) for strategy in bench.strategies}
    taken = bench.alternate(steps, lambda strategy: _measure(bench, strategy, steps[strategy]))
    return {strategy: spreads(samples) for strategy, samples in taken.items()}


def tables(result: dict[str, Any]) -> Iterator[Table]:
    columns = {
        "Training": ("training_s", "s", 0),
        "Crashes": ("crashes", "", 0),
        "Steps redone": ("redone", "", 0),
        "Undisturbed / actual": ("ratio", "", 3),
        "Lost to each crash": ("crash_s", "s", 2),
    }
    rows = [
        [STRATEGY_NAMES[strategy], *(ranged(row[key], *form) for key, *form in columns.values())]
        for strategy, row in result.items()
    ]
    yield Table("A crash every 15 s", ["Strategy", *columns], rows)


def targets(result: dict[str, Any]) -> Iterator[Target]:
    for strategy, row in result.items():
        ratio, measure = row["ratio"]["median"], f"a crash every 15 s, {STRATEGY_NAMES[strategy]}"
        yield Target("T7", measure, "≥ 0.90", f"{ratio:.3f}", ratio >= 0.9)
