"""A rank's share of each step's sequences, as micro-batches on its device."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ftsup.trainer.data.order import Sequences


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    weight: float
    """Scales its mean loss, so that the sum over micro-batches, averaged over ranks, is the mean
    over the whole batch, however unevenly that divides."""


def split(count: int, parts: int) -> list[range]:
    """`range(count)` in consecutive parts of nearly equal length, the longer ones first."""
    size, longer = divmod(count, parts)
    starts = [part * size + min(part, longer) for part in range(parts + 1)]
    return [range(starts[part], starts[part + 1]) for part in range(parts)]


class Batches:
    """`batches[step]` depends on the step alone. The next step is read ahead in a thread."""

    def __init__(
        self,
        sequences: Sequences,
        batch_size: int,
        *,
        micro_batch_size: int,
        rank: int,
        world_size: int,
        device: torch.device,
    ) -> None:
        self._sequences = sequences
        self._batch_size = batch_size
        self._world_size = world_size
        self._device = device
        shares = split(batch_size, world_size)
        self._share = shares[rank]
        # FSDP2 communicates in every pass, so all ranks must make equally many.
        self._parts = split(len(self._share), math.ceil(len(shares[0]) / micro_batch_size))
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._ahead: dict[int, Future[Tensor]] = {}

    def __getitem__(self, step: int) -> list[MicroBatch]:
        ahead = self._ahead.get(step)
        rows = self._read(step) if ahead is None else ahead.result()
        self._ahead = {step + 1: self._reader.submit(self._read, step + 1)}
        if self._device.type == "cuda":
            rows = rows.pin_memory().to(self._device, non_blocking=True)
        return [self._micro_batch(rows, part) for part in self._parts]

    def _read(self, step: int) -> Tensor:
        numbers = [step * self._batch_size + row for row in self._share or range(1)]
        return torch.from_numpy(self._sequences.read(numbers))

    def _micro_batch(self, rows: Tensor, part: range) -> MicroBatch:
        # A rank that has run out of sequences repeats one, with a weight of zero.
        rows = rows[part.start : part.stop] if part else rows[:1]
        weight = len(part) * self._world_size / self._batch_size
        return MicroBatch(rows[:, :-1].contiguous(), rows[:, 1:].contiguous(), weight)
