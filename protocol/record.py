"""What is known of a run at one point in its log, and what follows from that."""

import copy
import math
import statistics
from array import array
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Self

from ftsup.protocol import events as ev
from ftsup.protocol.incident import Incident
from ftsup.protocol.redo import Mismatch, Redo
from ftsup.protocol.timeline import FAULT_BUCKETS, Timeline

HISTORY_EVENTS = 500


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


class RunRecord:
    """`RunState` adds how events change it."""

    def __init__(self, keep_metrics: bool = True) -> None:
        self.started: ev.SupervisorStarted | None = None
        self.ended: ev.RunEnded | None = None
        self.described: ev.JobDescribed | None = None
        self.generation: ev.GenerationStarted | None = None
        self.standby: ev.StandbyChanged | None = None
        self.interval: ev.IntervalChanged | None = None
        self.sample: ev.RanksSampled | None = None
        self.peak_memory_bytes = 0
        """The most that any rank has reported."""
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
        self.latest_metrics: dict[str, float | None] = {}
        self.rows_intact = 0
        """Lowered to the length of `columns()` at each rollback, for those who keep copies."""
        self.snapshot: tuple[int, float] | None = None
        """Steps in the newest good snapshot, and when it was taken."""

        self.incidents: list[Incident] = []
        self.mismatches: list[Mismatch] = []
        """One for each recovery or resume that was seen not to be exact."""
        self.restarts = 0
        self.retries_left: int | None = None
        self.injections: list[ev.FaultInjected] = []
        self.commits: list[ev.CheckpointCommitted] = []
        """Every commit there has been; `checkpoints` holds those that are still on disk."""
        self.checkpoints: dict[int, ev.CheckpointCommitted] = {}
        self.checkpoint_failures = 0
        """In a row, since the last commit or the latest supervisor's start."""
        self.checkpoint_error: str | None = None
        self.durable: ev.CheckpointDurable | None = None
        """The checkpoint from which a new container would go on."""
        self.skipped_steps: list[int] = []
        self.last_rollback: int | None = None
        self.evictions: list[ev.DeviceEvicted] = []
        self.hosts: dict[str, ev.HostJoined | ev.HostLeft] = {}
        """The latest news of each, the coordinating one first. Empty for a job on one host."""
        self.sizes: list[tuple[float, int, int]] = []
        """From each time on, the devices that the job holds, spares included, and its ranks."""
        self.limits: dict[str, str] = {}
        """By topic, what limits the latest supervisor's protection."""
        self.notices: deque[ev.Notice] = deque(maxlen=200)
        self.history: deque[ev.Event] = deque(maxlen=HISTORY_EVENTS)
        """The latest events that a person would want to read."""

        self._keep_metrics = keep_metrics
        self._stall_s = 0.0
        self._furthest_step = 0
        self._retries_spent = False
        self._charged_s = 0.0
        self._payer: Incident | None = None
        self._last_world_size = 0
        self._resized_t = 0.0
        self._last_coordinator: str | None = None
        self._recovering: list[Incident] = []
        self._unexplained: list[ev.FaultInjected] = []
        self._redo = Redo()
        self._redoing: list[Incident] = []
        """Those whose `exact` the steps in `_redo` are to settle."""
        self._bucket_before_start: str | None = None
        """Set while a script without steps is taken to run, which may yet prove too early."""
        self._ended_by_start: list[Incident] = []

    def columns(self) -> "tuple[array[Any], ...]":
        """The arrays that hold a row for each surviving step."""
        losses = self.losses
        return losses.steps, losses.values, self.step_ends, self.step_times, self._stalls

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
    def spans_hosts(self) -> bool:
        return self.started is not None and self.started.max_hosts > 1

    @property
    def hosts_missing(self) -> int:
        """How many more must join before the job can start, or go on."""
        if not self.hosts or self.started is None or self.activity in ("ending", "ended"):
            return 0
        able = (name for name in self._hosts_there() if self.eviction_of(name) is None)
        return max(self.started.min_hosts - sum(1 for _ in able), 0)

    def eviction_of(self, host: str) -> ev.DeviceEvicted | None:
        """A broken GPU keeps its whole host from running ranks, until that joins anew."""
        since = self.hosts[host].t
        return next((e for e in self.evictions if e.host == host and e.t >= since), None)

    def host_of(self, rank: int) -> str | None:
        """None in a job on one host."""
        places = self.generation.ranks if self.generation and self.hosts else []
        return places[rank].host if 0 <= rank < len(places) else None

    def ranks_of(self, host: str | None) -> list[int]:
        places = self.generation.ranks if self.generation else []
        return [place.rank for place in places if place.host == host]

    def mean_size(self) -> tuple[float, float]:
        """Devices held and ranks, averaged over the time in which a supervisor ran."""
        ends = [*(t for t, _, _ in self.sizes[1:]), self.timeline.end]
        spans = [(end - t, *size) for (t, *size), end in zip(self.sizes, ends, strict=False)]
        total_s = sum(seconds for seconds, devices, _ in spans if devices)
        if total_s <= 0:
            return self.world_size, self.world_size
        devices_s, ranks_s = (sum(span[0] * span[i] for span in spans) for i in (1, 2))
        return devices_s / total_s, ranks_s / total_s

    @property
    def rows_before_resize(self) -> int:
        """How many rows of `columns()` are from another number of ranks."""
        return bisect_left(self.step_ends, self._resized_t)

    @property
    def recovering(self) -> Incident | None:
        return self._recovering[-1] if self._recovering else None

    @property
    def undetected(self) -> ev.FaultInjected | None:
        """An injected fault that the detector has yet to find."""
        return self._unexplained[0] if self._unexplained else None

    def lost_s(self, incident: Incident) -> float:
        """The wall time that an incident has cost so far."""
        pending_s = self._fault_s() - self._charged_s if incident is self._payer else 0.0
        return max(incident.lost_s + pending_s, 0.0)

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

    def step_time_s(self, since_resize: bool = False) -> float | None:
        """The median step; in a very long run, of 10,000 or more steps spread evenly over it."""
        first = self.rows_before_resize if since_resize else 0
        rows = len(self.step_times) - first
        return statistics.median(self.step_times[first :: rows // 20_000 + 1]) if rows else None

    def _hosts_there(self) -> list[str]:
        return [name for name, news in self.hosts.items() if isinstance(news, ev.HostJoined)]

    def _fault_s(self) -> float:
        totals = self.timeline.totals()
        if not self.reports_steps:
            totals["lost_work"] = 0.0
        return sum(totals[bucket] for bucket in FAULT_BUCKETS)

    def take_columns(self, other: Self) -> None:
        """Take over the arrays of a state that is no longer needed, with whatever they hold."""
        self.losses, self.step_ends = other.losses, other.step_ends
        self.step_times, self._stalls = other.step_times, other._stalls

    def copy_without_steps(self) -> Self:
        """An independent copy with empty `columns()` and `metrics`, so a cheap one to keep."""
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, array):
                setattr(twin, name, array(value.typecode))
            elif isinstance(value, list | dict | deque):
                setattr(twin, name, value.copy())
        twin.losses, twin.metrics, twin.timeline = type(self.losses)(), {}, self.timeline.copy()
        # Only the incidents that can still change need copies of their own.
        twin._redo = copy.copy(self._redo)
        changing = (*self._recovering, *self._redoing, *self._ended_by_start, self._payer)
        own = {id(each): copy.copy(each) for each in changing if each}
        if own:
            twin.incidents = [own.get(id(each), each) for each in self.incidents]
            twin._recovering = [own[id(each)] for each in self._recovering]
            twin._redoing = [own[id(each)] for each in self._redoing]
            twin._ended_by_start = [own[id(each)] for each in self._ended_by_start]
            twin._payer = own.get(id(self._payer))
        return twin
