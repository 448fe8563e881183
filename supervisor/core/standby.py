"""Starts generations, and keeps the next one parked before it is needed."""

from typing import NamedTuple

from ftsup.protocol import messages as msg
from ftsup.protocol.config import Depth
from ftsup.protocol.events import StandbyChanged
from ftsup.supervisor.core import instructions as do
from ftsup.supervisor.core.generation import Generation, RankView
from ftsup.supervisor.core.inputs import Probed
from ftsup.supervisor.core.setup import Setup

_FAILURES_TO_DEGRADE = 3
_REPLACE_AFTER_S = 0.5
_MOST_DOUBLINGS = 7


class Hints(NamedTuple):
    """What a new generation may count on; see `Spawn`."""

    restart_count: int
    resuming: bool
    snapshots_on: bool


class Standby:
    def __init__(self, setup: Setup, out: do.Outbox) -> None:
        config, self._out = setup.config, out
        self.depth: Depth = "warm"
        if config.standby != "auto":
            self.depth = config.standby
        elif config.builtin and config.device == "cpu":
            self.depth = "hot"
        if config.no_python:
            self.depth = "off"
        self._startup_s = config.timeouts.seconds("startup")
        self._can_fork: bool | None = None
        self.generation: Generation | None = None
        self.dying: set[int] = set()
        self._next_number = setup.past.next_generation
        self._is_ready = False
        self._started_at = self._not_before = 0.0
        self._failures = 0
        self._losses = 0
        """In a row, whatever the cause."""
        self._asked_for_forks = config.builtin

    @property
    def is_hot(self) -> bool:
        return self.generation is not None and self.generation.depth == self.depth == "hot"

    @property
    def is_busy(self) -> bool:
        """Something of ours competes with the live job for cores."""
        if self.generation is not None:
            return not self._is_ready
        return self._asked_for_forks and self._can_fork is None

    @property
    def is_awaited(self) -> bool:
        """One will be ready by and by, and is not yet."""
        if self.generation is not None:
            return not self._is_ready
        return self.depth != "off" and (self._is_usable or self.is_busy)

    @property
    def _is_usable(self) -> bool:
        return self._can_fork or (self.depth == "hot" and self._can_fork is False)

    def spawn(self, devices: tuple[int, ...], depth: Depth, hints: Hints) -> Generation:
        generation = Generation(self._next_number, devices, depth)
        self._next_number += 1
        self._out.emit(do.Spawn(generation.number, devices, depth == "warm", *hints))
        return generation

    def note_imports(self, live: Generation) -> None:
        """Once every cold rank has said how it imported torch, a fork server can do likewise."""
        if self._asked_for_forks or self.depth == "off":
            return
        reports = [view.imported for view in live.ranks if view.imported]
        if len(reports) < live.size:
            return
        self._asked_for_forks = True
        first = reports[0]
        if all(
            (each.environment, each.later_environment)
            == (first.environment, first.later_environment)
            for each in reports
        ):
            self._out.emit(do.PrepareForks(first))
        else:
            self.note_forks("the script sets other variables on each rank before importing torch")

    def note_forks(self, problem: str | None) -> None:
        self._can_fork = problem is None
        if problem is not None and self.depth == "warm":
            self.depth = "off"
            self._out.warn(f"no standby, so restarts will be cold: {problem}")

    def keep_only(self, devices: tuple[int, ...]) -> None:
        if self.generation is not None and self.generation.devices != devices:
            self.discard()

    def maintain(
        self, devices: tuple[int, ...], tracked: bool, hints: Hints, urgent: bool = False
    ) -> None:
        """Call while the live job is making progress. If `urgent`, the last need not be gone."""
        self.keep_only(devices)
        if self.depth == "hot" and not tracked:
            self.depth = "warm" if self._can_fork is not False else "off"
            self._out.warn(
                "a hot standby needs job.track(), or it could not park; using a warm one"
            )
        free = (urgent or not self.dying) and self._out.awake >= self._not_before
        if self.depth != "off" and self._is_usable and self.generation is None and free:
            self.generation = self.spawn(devices, self.depth, hints)
            self._is_ready, self._started_at = False, self._out.awake
            self._log("preparing")

    def hear(self, view: RankView, message: msg.AnyMessage) -> None:
        generation = self.generation
        assert generation is not None
        if isinstance(message, msg.Failed):
            if message.category == "out_of_memory" and generation.depth == "hot":
                self.turn_hot_off()
            self.lose(f"rank {view.rank} raised {message.summary}", message.category != "peer")
        elif isinstance(message, msg.Hello | msg.Ready) and not self._is_ready:
            warm = generation.depth == "warm"
            if all(each.greeted if warm else each.ready for each in generation.ranks):
                self._is_ready, self._failures, self._losses = True, 0, 0
                self._log("ready")

    def tick(self) -> None:
        generation, awake = self.generation, self._out.awake
        if generation is None or not generation.spawned:
            return
        if not self._is_ready and awake - self._started_at > self._startup_s:
            self.lose("it never became ready", own_fault=True)
        elif any(view.is_silent(awake - msg.PARKED_HEARTBEAT_S) for view in generation.ranks):
            self._out.emit(do.Probe(generation.number))

    def note_probe(self, probe: Probed) -> None:
        if probe.stopped and not probe.suspended:
            self.lose(f"rank {min(probe.stopped)} is stopped", own_fault=False)

    def turn_hot_off(self) -> None:
        self.depth = "warm" if self._can_fork else "off"
        self._out.warn("a hot standby does not fit in memory beside the job, so it is turned off")

    def lose(self, why: str, own_fault: bool) -> None:
        self._out.warn(f"the standby is being replaced: {why}")
        self.discard()
        self._failures += own_fault
        self._losses += 1
        # A system that is out of processes or memory must not be asked twice a second.
        doublings = max(self._failures, min(self._losses - _FAILURES_TO_DEGRADE, _MOST_DOUBLINGS))
        self._not_before = self._out.awake + _REPLACE_AFTER_S * 2**doublings
        if self._failures >= _FAILURES_TO_DEGRADE:
            self.depth = "warm" if self.depth == "hot" and self._can_fork else "off"
            self._failures = 0
            self._out.warn(f"standbys keep failing; from now on standby is {self.depth}")

    def discard(self) -> None:
        if (generation := self.take()) is not None:
            self.dying.add(generation.number)
            self._out.emit(do.Kill(generation.number))

    def take(self) -> Generation | None:
        generation = self.generation
        if generation is not None:
            self._log("none")
            self.generation = None
        return generation

    def _log(self, state: str) -> None:
        assert self.generation is not None
        depth, number = self.generation.depth, self.generation.number
        self._out.log(StandbyChanged(self._out.now, depth, state, number))
