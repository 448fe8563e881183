"""The one fold from events to a run's state. Status, report, dashboard and resume all use it."""

import math
import statistics
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ftsup.protocol import events as ev
from ftsup.protocol.timeline import Timeline

# The incidents that each injected fault can turn into.
_SYMPTOMS = {
    "crash": ("crash",),
    "exception": ("crash",),
    "hang": ("hang",),
    "deadlock": ("hang",),
    "gil": ("hang",),
    "desync": ("hang", "crash"),
    "slow": ("straggler",),
    "nan": ("nan",),
    "container": ("lost_host",),
}


@dataclass
class Incident:
    """A fault and its recovery. Each time is None until that phase has ended."""

    opened: ev.IncidentOpened
    fault_t: float
    injected: str | None = None
    restarted_t: float | None = None
    restored_t: float | None = None
    recovered_t: float | None = None
    restored_from: str | None = None
    steps_redone: int | None = None
    steps_done: int = 0
    """Steps done when it struck. It is over once the step after those is done."""

    def phases(self, now: float) -> list[tuple[str, float]]:
        """Seconds of detect, restart, restore and redo, as far as they have come by `now`."""
        result = [("detect", self.opened.t - self.fault_t)]
        if self.opened.action != "restart":
            return result
        start = self.opened.t
        ends = {"restart": self.restarted_t, "restore": self.restored_t, "redo": self.recovered_t}
        for name, end in ends.items():
            result.append((name, max((now if end is None else end) - start, 0.0)))
            if end is None:
                break
            start = end
        return result


@dataclass
class Series:
    """A value for each of some surviving steps, in step order. NaN stands for none."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, step: int, value: float | None) -> None:
        self.steps.append(step)
        self.values.append(math.nan if value is None else value)

    def cut(self, step: int) -> None:
        keep = bisect_left(self.steps, step)
        del self.steps[keep:], self.values[keep:]


class RunState:
    """Feed it events in order with `apply`."""

    def __init__(self, keep_metrics: bool = True) -> None:
        self.started: ev.SupervisorStarted | None = None
        self.ended: ev.RunEnded | None = None
        self.described: ev.JobDescribed | None = None
        self.generation: ev.GenerationStarted | None = None
        self.standby: ev.StandbyChanged | None = None
        self.interval: ev.IntervalChanged | None = None
        self.sample: ev.RanksSampled | None = None
        self.phase: ev.PhaseStarted | None = None
        self.activity = "starting"
        """`starting`, `training`, `restarting`, `restoring`, `ending` or `ended`."""
        self.timeline = Timeline()

        self.step = 0
        """Steps done."""
        self.reports_steps = False
        self.losses = Series()
        # These three run parallel to `losses`.
        self.step_ends: array[float] = array("d")
        self.step_times: array[float] = array("f")
        self._stalls: array[float] = array("f")
        self.metrics: dict[str, Series] = {}
        self.snapshot: tuple[int, float] | None = None
        """Steps in the newest good snapshot, and when it was taken."""

        self.incidents: list[Incident] = []
        self.restarts = 0
        self.retries_left: int | None = None
        self.injections: list[ev.FaultInjected] = []
        self.commits: list[ev.CheckpointCommitted] = []
        """Every commit there has been; `checkpoints` holds those that are still on disk."""
        self.checkpoints: dict[int, ev.CheckpointCommitted] = {}
        self.skipped_steps: list[int] = []
        self.last_rollback: int | None = None
        self.evictions: list[ev.DeviceEvicted] = []
        self.notices: deque[ev.Notice] = deque(maxlen=200)

        self._keep_metrics = keep_metrics
        self._stall_s = 0.0
        self._furthest_step = 0
        self._recovering: list[Incident] = []
        self._unexplained: list[ev.FaultInjected] = []

    def apply(self, event: ev.Event) -> None:
        if type(event) is ev.Step:
            self._step(event)
            return
        if isinstance(event, ev.SupervisorStarted):
            self._supervisor_started(event)
        self.advance(event.t)
        self._apply_transition(event)
        self._apply_record(event)

    def apply_all(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            self.apply(event)

    def advance(self, now: float) -> None:
        """Let time pass with nothing happening, as it does between a live run's events."""
        if now > self.timeline.end and self.started is not None and self.ended is None:
            self.timeline.end = now

    @property
    def world_size(self) -> int:
        if self.generation is not None:
            return len(self.generation.ranks)
        return self.started.world_size if self.started else 0

    @property
    def total_steps(self) -> int | None:
        if self.described is not None and self.described.total_steps is not None:
            return self.described.total_steps
        return self.started.total_steps if self.started else None

    @property
    def wall_s(self) -> float:
        return self.timeline.end - self.timeline.start

    @property
    def recovering(self) -> Incident | None:
        return self._recovering[-1] if self._recovering else None

    def time_s(self) -> dict[str, float]:
        totals = self.timeline.totals()
        if not self.reports_steps:
            # Without steps there is no telling which of the running time was of use.
            for bucket in ("productive", "lost_work"):
                totals["other_phases"] += totals[bucket]
                totals[bucket] = 0.0
        # Snapshot stalls are too short and too many to be spans of their own.
        stall_s = min(max(self._stall_s, 0.0), totals["productive"])
        totals["productive"] -= stall_s
        totals["save"] += stall_s
        return totals

    def goodput(self) -> float | None:
        if not self.reports_steps or self.wall_s <= 0:
            return None
        return self.time_s()["productive"] / self.wall_s

    def step_time_s(self) -> float | None:
        """The median step; in a very long run, of 10,000 or more steps spread evenly over it."""
        times = self.step_times
        return statistics.median(times[:: len(times) // 20_000 + 1]) if times else None

    def _step(self, event: ev.Step) -> None:
        if event.step < self.step:
            self._roll_back(event.step)
        self.advance(event.t)
        self.reports_steps = True
        self.step = event.step + 1
        self.losses.add(event.step, event.loss)
        self.step_ends.append(self.timeline.end)
        self.step_times.append(event.dt)
        self._stalls.append(event.stall)
        self._stall_s += event.stall
        if event.snap:
            self.snapshot = (self.step, event.t)
        if event.metrics and self._keep_metrics:
            self._add_metrics(event.step, event.metrics)
        if self.step > self._furthest_step:
            self._furthest_step = self.step
            if self.started is not None and self.activity == "training":
                self.retries_left = self._full_retries(self.started)
        if self._recovering:
            self._settle()

    def _add_metrics(self, step: int, metrics: dict[str, float | None]) -> None:
        for name, value in metrics.items():
            if name not in self.metrics:
                self.metrics[name] = Series()
            self.metrics[name].add(step, value)

    def _full_retries(self, started: ev.SupervisorStarted) -> int | None:
        if started.max_restarts is None or started.max_retries is None:
            return started.max_retries
        return max(min(started.max_retries, started.max_restarts - self.restarts), 0)

    def _apply_transition(self, event: ev.Event) -> None:
        """The events that change which bucket time goes to."""
        match event:
            case ev.IncidentOpened():
                self._incident_opened(event)
            case ev.RestoreStarted():
                self.activity = "restoring"
                if self._recovering:
                    self.timeline.switch("restore")
                for incident in self._recovering:
                    if incident.restored_t is None:
                        incident.restarted_t = event.t
            case ev.TrainingStarted():
                self._training_started(event)
            case ev.PhaseStarted() if self.activity == "training":
                self.phase = event
                self.timeline.switch("save" if event.name == "save" else "other_phases")
            case ev.PhaseEnded() if self.activity == "training":
                self.phase = None
                self.timeline.switch("productive")
            case ev.ShutdownStarted():
                self._leave_training("ending", "shutdown")
                self._settle(finished=event.reason == "finished")
            case ev.RunEnded():
                if event.step is not None:
                    self._roll_back(event.step)
                self._leave_training("ended", "downtime")
                self._recovering.clear()
                self.ended = event
                self.standby = self.snapshot = None

    def _apply_record(self, event: ev.Event) -> None:
        """The events that are only remembered."""
        match event:
            case ev.GenerationStarted():
                self.generation = event
            case ev.JobDescribed():
                self.described = event
            case ev.MetricsLogged() if self._keep_metrics:
                self._add_metrics(event.step, event.metrics)
            case ev.RanksSampled():
                self.sample = event
            case ev.FaultInjected():
                self.injections.append(event)
                self._unexplained.append(event)
            case ev.RolledBack():
                self.last_rollback = event.step
            case ev.BatchSkipped():
                self.skipped_steps.append(event.step)
            case ev.DeviceEvicted():
                self.evictions.append(event)
            case ev.StandbyChanged():
                self.standby = event
            case ev.CheckpointCommitted():
                self.commits.append(event)
                self.checkpoints[event.step] = event
            case ev.CheckpointRemoved():
                self.checkpoints.pop(event.step, None)
            case ev.IntervalChanged():
                self.interval = event
            case ev.Notice():
                self.notices.append(event)

    def _supervisor_started(self, event: ev.SupervisorStarted) -> None:
        if self.started is None:
            self.timeline = Timeline(event.t)
        else:
            self._leave_training("starting", "downtime")
        self.started, self.ended = event, None
        self.advance(event.t)
        self.timeline.switch("startup")
        self.generation = self.described = self.standby = self.snapshot = self.sample = None
        self.retries_left = self._full_retries(event)

    def _incident_opened(self, event: ev.IncidentOpened) -> None:
        incident = Incident(event, min(event.since, event.t), steps_done=self.step)
        for injection in self._unexplained:
            if event.kind in _SYMPTOMS.get(injection.kind, ()):
                incident.fault_t, incident.injected = min(injection.t, event.t), injection.kind
                self._unexplained.remove(injection)
                break
        self.incidents.append(incident)
        if event.action == "warn":
            return
        self._unexplained.clear()
        if event.retries_left is not None:
            self.retries_left = event.retries_left
        if event.kind in ("crash", "hang"):
            # Steps that were done after the fault, by ranks that did not need the culprit, stand.
            since = max(incident.fault_t, self._last_step_end())
            self.timeline.relabel(since, ("productive", "save", "other_phases"), "detect")
        if event.action == "restart":
            self.restarts += event.kind != "lost_host"
            self._recovering.append(incident)
            self._leave_training("restarting", "restart")
        else:
            self._leave_training("ending", "shutdown")

    def _training_started(self, event: ev.TrainingStarted) -> None:
        for incident in self._recovering:
            if incident.restored_t is not None:
                continue
            if incident.restarted_t is None:
                incident.restarted_t = event.t
            incident.restored_t, incident.restored_from = event.t, event.source
            if event.step is not None:
                incident.steps_done = max(incident.steps_done, event.step)
                incident.steps_redone = incident.steps_done - event.step
        if event.step is not None:
            self.reports_steps = True
            self._roll_back(event.step)
            self.step = event.step
        self.activity = "training"
        self.timeline.switch("productive")
        self._settle(finished=event.step is None)

    def _settle(self, finished: bool = False) -> None:
        """Close the incidents whose interrupted step is done, or that have none left to do."""
        for incident in list(self._recovering):
            # A step that gave a NaN was finished, yet it is the one that must be done again.
            spoiled = incident.opened.kind in ("nan", "spike")
            goal = incident.steps_done + (0 if spoiled else 1)
            if incident.restored_t is not None and (finished or self.step >= goal):
                incident.recovered_t = self.timeline.end
                self._recovering.remove(incident)

    def _leave_training(self, activity: str, bucket: str) -> None:
        if self.reports_steps:
            # Time since the last step is an unfinished step, or else the way out of the loop.
            unfinished = "shutdown" if bucket == "shutdown" else "lost_work"
            self.timeline.relabel(self._last_step_end(), ("productive",), unfinished)
        self.activity, self.phase = activity, None
        self.timeline.switch(bucket)

    def _last_step_end(self) -> float:
        return self.step_ends[-1] if self.step_ends else self.timeline.start

    def _roll_back(self, step: int) -> None:
        self.losses.cut(step)
        keep = len(self.losses.steps)
        self._stall_s -= sum(self._stalls[keep:])
        del self.step_ends[keep:], self.step_times[keep:], self._stalls[keep:]
        for series in self.metrics.values():
            series.cut(step)
        self.timeline.relabel(self._last_step_end(), ("productive",), "lost_work")
        self.step = min(self.step, step)
        if self.snapshot is not None and self.snapshot[0] > step:
            self.snapshot = None
