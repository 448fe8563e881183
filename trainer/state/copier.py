"""Copies captured tensors into a slot: at once on CPU, behind the next step on CUDA."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from ftsup.trainer.state.finite import all_finite, checked, largest_magnitude
from ftsup.trainer.state.slots import Slot
from ftsup.trainer.state.tracked import Capture

Completion = Callable[[], bool]
"""Waits for the copy to end, and says whether the state was finite."""


class HostCopier:
    def beside_training(self) -> AbstractContextManager[object]:
        return nullcontext()

    @torch.no_grad()
    def start(self, capture: Capture, slot: Slot) -> Completion:
        finite = slot.sweep.copy(capture.sources())
        return lambda: finite

    def before_optimizer_step(self) -> None:
        pass

    def take_device_stall_s(self) -> float:
        return 0.0


class CudaCopier:
    """Trained tensors go on a side stream, and only the next optimizer step waits for them."""

    def __init__(self, device: torch.device, may_defer: bool = True) -> None:
        """Without `may_defer` the next step waits for all of the copy."""
        self._device, self._may_defer = device, may_defer
        self._stream = torch.cuda.Stream(device)
        self._in_flight: torch.cuda.Event | None = None
        self._stalls: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._magnitude = torch.zeros((), dtype=torch.float64, device="cpu", pin_memory=True)

    def beside_training(self) -> AbstractContextManager[object]:
        """For other reads of the state. They are over when the next `start` has completed."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        return torch.cuda.stream(self._stream)

    @torch.no_grad()
    def start(self, capture: Capture, slot: Slot) -> Completion:
        pieces, sources = capture.plan.pieces, capture.sources()
        main = torch.cuda.current_stream(self._device)
        deferred = []
        began = self._mark()
        for piece, view, source in zip(pieces, slot.views, sources, strict=True):
            if source.is_cuda and piece.role == "trained":
                deferred.append((view, source))
            else:
                # Ordered before the next step's kernels, which may change it.
                view.copy_(source, non_blocking=True)
        self._stalls.append((began, self._mark()))
        to_check = checked(pieces, sources)
        on_device = [tensor for tensor in to_check if tensor.is_cuda]
        on_host = [tensor.reshape(-1) for tensor in to_check if not tensor.is_cuda]
        # Adam keeps one step counter on the host for every parameter; check those in one go.
        small = [tensor for tensor in on_host if tensor.numel() == 1]
        large = [tensor for tensor in on_host if tensor.numel() > 1]
        host_finite = all_finite([*large, *([torch.cat(small)] if small else [])])
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            if on_device:
                self._magnitude.copy_(largest_magnitude(on_device), non_blocking=True)
            for view, source in deferred:
                view.copy_(source, non_blocking=True)
            copied = self._in_flight = torch.cuda.Event(blocking=True)
            copied.record()
        # The check reads gradients too, which the next backward pass changes.
        if not self._may_defer or any(piece.role == "gradient" for piece in pieces):
            self.before_optimizer_step()

        def complete() -> bool:
            copied.synchronize()
            # Until now the sources had to stay alive, or their memory could have been reused.
            sources.clear()
            return host_finite and bool(self._magnitude.isfinite())

        return complete

    def before_optimizer_step(self) -> None:
        if self._in_flight is not None:
            began = self._mark()
            torch.cuda.current_stream(self._device).wait_event(self._in_flight)
            self._stalls.append((began, self._mark()))
            self._in_flight = None

    def take_device_stall_s(self) -> float:
        """How long snapshots have held up the training stream since the last call."""
        stall_ms = 0.0
        while self._stalls and self._stalls[0][1].query():
            began, ended = self._stalls.pop(0)
            stall_ms += began.elapsed_time(ended)
        return stall_ms / 1000

    def _mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
