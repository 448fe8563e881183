"""What the runtime does around the steps of tracked optimizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ftsup.trainer.state.tracked import TrackedState


class OptimizerWatch:
    def __init__(self, state: TrackedState, before_step: Callable[[], None]) -> None:
        self._state, self._before_step = state, before_step
        self._stepped = False
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        for optimizer in state.optimizers:
            optimizer.register_step_pre_hook(self._on_step)

    def _on_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepped = True
        self._before_step()
        if self._buffers is not None:
            optimizer.zero_grad(set_to_none=True)

    def begin_step(self, skip: bool) -> None:
        """A skipped step runs, so that loaders and schedulers advance, but changes no model."""
        self._stepped = False
        if skip:
            buffers = [buffer for module in self._state.modules for buffer in module.buffers()]
            self._buffers = [(buffer, buffer.clone()) for buffer in buffers]

    def end_step(self) -> None:
        if self._buffers is not None:
            with torch.no_grad():
                for buffer, before in self._buffers:
                    buffer.copy_(before)
            self._buffers = None

    def is_accumulating(self) -> bool:
        """Whether gradients wait for a later step. No snapshot holds gradients."""
        if self._stepped:
            return False
        return any(parameter.grad is not None for parameter in self._state.trained_parameters())
