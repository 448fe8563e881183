"""Settles each input of a plan: from its option, else from a recorded run, else by default."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from ftsup.cli.plan import quantities as read
from ftsup.protocol.errors import UsageError
from ftsup.protocol.text import count
from ftsup.supervisor.planning.forecast import Scenario


class Input(NamedTuple):
    option: str
    label: str
    parse: Callable[[str, str], float]
    default: str | None = None


INPUTS = {
    "gpus": Input("--gpus", "GPUs", read.gpu_count),
    "gpu_mtbf_s": Input("--gpu-mtbf", "MTBF of one GPU", read.duration, "50000h"),
    "mtbf_s": Input("--mtbf", "MTBF of the job", read.duration),
    "state_bytes": Input("--state-size", "State", read.size),
    "bytes_per_s": Input("--bandwidth", "Bandwidth", read.rate),
    "save_s": Input("--save", "Saving a checkpoint", read.duration, "1m"),
    "recover_s": Input("--recover", "Recovery from a checkpoint", read.duration, "5m"),
    "recover_memory_s": Input("--recover-memory", "Recovery from memory", read.duration, "10s"),
    "step_s": Input("--step-time", "Step", read.duration, "1s"),
    "snapshot_s": Input("--snapshot", "Stall of a snapshot", read.duration, "15ms"),
    "host_share": Input("--lost-hosts", "Faults that lose a host", read.share, "25%"),
    "peer_share": Input("--from-peer", "Of those, saved by a peer", read.share),
    "repair_s": Input("--repair", "Repair of a host", read.duration, "24h"),
    "duration_s": Input("--duration", "Wall time", read.duration, "30d"),
    "mfu": Input("--mfu", "MFU", read.share),
    "interval_s": Input("--ckpt-every", "Checkpoint interval", read.duration),
}
# Each of these can be given, or else follows from the others named.
_MADE_OF = {"mtbf_s": ("gpu_mtbf_s",), "save_s": ("state_bytes", "bytes_per_s")}


@dataclass
class Inputs:
    values: dict[str, float] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    """`given`, `measured`, `assumed`, or `derived` from other inputs."""
    notices: list[str] = field(default_factory=list)

    def offer(self, name: str, value: float, source: str) -> None:
        """The first offer stands."""
        if name not in self.values:
            self.values[name], self.sources[name] = value, source

    def drop(self, name: str) -> None:
        self.values.pop(name, None)
        self.sources.pop(name, None)

    def scenario(self) -> Scenario:
        unset = dict.fromkeys(("gpus", "mfu", "interval_s"))
        return msgspec.convert(unset | self.values, Scenario)


def gather(options: dict[str, str], run: str | None) -> Inputs:
    inputs = Inputs()
    for name, each in INPUTS.items():
        if each.option in options:
            inputs.offer(name, each.parse(options[each.option], each.option), "given")
    given = set(inputs.values)
    _refuse_conflicts(given)
    if run is not None:
        _add_measured(inputs, run)
    if "save_s" not in given:
        _derive_save(inputs, given)
    for name, each in INPUTS.items():
        if each.default is not None:
            inputs.offer(name, each.parse(each.default, each.option), "assumed")
    for whole in given & _MADE_OF.keys():
        for part in _MADE_OF[whole]:
            inputs.drop(part)
    if "mtbf_s" not in given:
        if "gpus" not in inputs.values:
            raise UsageError(
                "name the job's size with --gpus, its time between faults with --mtbf, or a "
                "recorded run, as in `ftsup plan --gpus 10000`"
            )
        inputs.offer("mtbf_s", inputs.values["gpu_mtbf_s"] / inputs.values["gpus"], "derived")
    return inputs


def _refuse_conflicts(given: set[str]) -> None:
    for whole in given & _MADE_OF.keys():
        if parts := [INPUTS[part].option for part in _MADE_OF[whole] if part in given]:
            option = INPUTS[whole].option
            raise UsageError(
                f"{option} takes the place of {' and '.join(parts)}; give one or the other"
            )


def _derive_save(inputs: Inputs, given: set[str]) -> None:
    values, parts = inputs.values, _MADE_OF["save_s"]
    missing = [INPUTS[part].option for part in parts if part not in values]
    if not missing:
        inputs.offer("save_s", values["state_bytes"] / values["bytes_per_s"], "derived")
    elif given.intersection(parts):
        raise UsageError(
            f"the time of a save needs {missing[0]} too; add that, or give the time with --save"
        )


def _add_measured(inputs: Inputs, name: str) -> None:
    from ftsup.protocol.eventlog import read_log
    from ftsup.protocol.rundir import find_log
    from ftsup.supervisor.planning.recorded import measurements

    log = find_log(name)
    run, omissions = read_log(log, keep_metrics=False)
    if not run.step_times:
        raise UsageError(
            f"{log} holds no steps, so it has measured nothing; name a run that has trained in "
            "job.steps(), or give the figures as options"
        )
    inputs.notices += omissions.notices(growing=run.ended is None)
    if inputs.values.get("gpus", run.world_size) != run.world_size:
        inputs.notices.append(
            f"the measured figures are from {count(run.world_size, 'rank')}, and are not scaled"
        )
    for each, value in measurements(run).items():
        inputs.offer(each, value, "measured")
