"""The inputs of a plan that a recorded run has measured."""

from statistics import fmean, median

from ftsup.protocol.fold import Incident, RunState
from ftsup.protocol.summary import summarize

# One fault says little about a rate.
_FAULTS_TO_TRUST = 2
_RECENT_STEPS = 10_000


def measurements(run: RunState) -> dict[str, float]:
    """By the name of the input. What the run cannot tell is left out."""
    faults = [each for each in run.incidents if each.opened.kind in ("crash", "hang", "lost_host")]
    found = {
        "gpus": run.world_size,
        "mfu": summarize(run, alive=False).mfu,
        "recover_s": _recovery_s(faults, ("disk",)),
        "recover_memory_s": _recovery_s(faults, ("memory", "peer")),
        **_steps(run),
        **_saves(run),
    }
    measured = {name: value for name, value in found.items() if value is not None and value > 0}
    return measured | _rates(run, faults)


def _recovery_s(faults: list[Incident], sources: tuple[str, ...]) -> float | None:
    """The mean, since it is the sum over many faults that goodput pays."""
    times_s = [
        each.restored_t - each.fault_t
        for each in faults
        if each.restored_t is not None and each.restored_from in sources
    ]
    return fmean(times_s) if times_s else None


def _steps(run: RunState) -> dict[str, float]:
    # The plan is for the last number of ranks, which an elastic job has not always had.
    rows = len(run.step_times) - (run.rows_before_resize if run.spans_hosts else 0)
    rows = min(rows or _RECENT_STEPS, _RECENT_STEPS)
    *_, times_s, stalls_s = (column[-rows:] for column in run.columns())
    if not times_s:
        return {}
    step_s = median(time_s - stall_s for time_s, stall_s in zip(times_s, stalls_s, strict=True))
    return {"step_s": step_s, "snapshot_s": median([each for each in stalls_s if each] or [0])}


def _saves(run: RunState) -> dict[str, float]:
    if not run.commits:
        return {}
    state_bytes = run.commits[-1].bytes
    save_s = median(commit.write_s for commit in run.commits)
    if run.described is not None and run.described.protection == "disk":
        # The ranks wrote their parts, and `write_s` is only the commit that came after.
        pauses_s = [end - start for start, end, bucket in run.timeline.spans() if bucket == "save"]
        save_s = median(pauses_s or [0.0])
    if save_s <= 0:
        return {"state_bytes": state_bytes}
    return {"state_bytes": state_bytes, "bytes_per_s": state_bytes / save_s}


def _rates(run: RunState, faults: list[Incident]) -> dict[str, float]:
    """Injected faults tell what a recovery takes, but not how often one is needed."""
    faults = [each for each in faults if each.injected is None]
    running_s = run.wall_s - run.time_s()["downtime"]
    ranks = run.mean_size()[1] if run.spans_hosts else run.world_size
    if len(faults) < _FAULTS_TO_TRUST or running_s * ranks <= 0:
        return {}
    rates = {"gpu_mtbf_s": running_s * ranks / len(faults)}
    sources = [each.restored_from for each in faults if each.opened.kind == "lost_host"]
    if len(sources) >= _FAULTS_TO_TRUST:
        rates["host_share"] = len(sources) / len(faults)
        if spared := sum(source in ("memory", "peer") for source in sources):
            rates["peer_share"] = spared / sum(source is not None for source in sources)
    return rates
