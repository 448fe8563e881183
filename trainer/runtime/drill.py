"""A rank's part in `ftsup drill`: a short loop, one pause, and facts that explain a mismatch."""

import gc
import inspect
import os
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from ftsup.protocol.drill import DRILL_VARIABLE, FACTS_NAME, GATE_NAME, DrillFacts, DrillOrder
from ftsup.protocol.rundir import replace_file
from ftsup.trainer.runtime.agent import Agent
from ftsup.trainer.state.tracked import TrackedState

_STATEFUL = (Optimizer, LRScheduler, torch.amp.GradScaler, AveragedModel, DataLoader)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_POLL_S = 0.02


class Drill:
    def __init__(self, order: DrillOrder, agent: Agent, state: TrackedState) -> None:
        self._order, self._agent, self._state = order, agent, state
        self._folder = Path(agent.role.run_dir)
        self._cut_short = False
        self.has_warmup = False

    @classmethod
    def if_ordered(cls, agent: Agent | None, state: TrackedState) -> "Drill | None":
        text = os.environ.get(DRILL_VARIABLE)
        if agent is None or text is None:
            return None
        return cls(msgspec.json.decode(text, type=DrillOrder), agent, state)

    def shorten(self, n: int) -> int:
        self._cut_short = n > self._order.steps
        return min(n, self._order.steps)

    def follow(self, steps: Iterator[int]) -> Iterator[int]:
        for step in steps:
            if step == self._order.hold_at:
                self._hold()
            yield step
        if self._cut_short:
            # What follows the loop would take a few steps' model for the result, and save it.
            raise SystemExit(0)

    def _hold(self) -> None:
        gate, facts = self._folder / GATE_NAME, self._folder / FACTS_NAME
        if gate.exists() and facts.exists():
            return
        with self._agent.phase("drill", None):
            while not gate.exists():
                time.sleep(_POLL_S)
            if self._state.rank == 0:
                with suppress(OSError):
                    replace_file(facts, msgspec.json.encode(self._look_around()))

    def _look_around(self) -> DrillFacts:
        # By `type`, since `isinstance` would wake lazy proxies.
        kinds = (*_STATEFUL, DistributedDataParallel)
        found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        facts = DrillFacts(
            ddp=any(isinstance(each, DistributedDataParallel) for each in found),
            warmup=self.has_warmup,
            untracked=self._untracked([*found, *_script_generators()]),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        if self._state.device.type == "cuda":
            free, facts.gpu_total_bytes = torch.cuda.mem_get_info(self._state.device)
            facts.gpu_used_bytes = facts.gpu_total_bytes - free
        return facts

    def _untracked(self, found: list[object]) -> list[str]:
        tracked = list(self._state.objects.values())
        # A tracked object usually saves its parts, as a chain of schedulers does.
        parts = [part for each in tracked for part in getattr(each, "__dict__", {}).values()]
        parts += [item for part in parts if isinstance(part, list | tuple) for item in part]
        covered = {*map(id, tracked), *map(id, parts)}
        left = [each for each in found if not isinstance(each, DistributedDataParallel)]
        return sorted({type(each).__name__ for each in left if id(each) not in covered})


def _script_generators() -> list[object]:
    """Only those that the script's own frames name, as libraries keep many."""
    found: list[object] = []
    frame = inspect.currentframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(("ftsup.", "runpy")):
            values = [*frame.f_locals.values(), *frame.f_globals.values()]
            found += [value for value in values if issubclass(type(value), _GENERATORS)]
        frame = frame.f_back
    return found
