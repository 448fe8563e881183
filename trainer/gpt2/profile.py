"""Measures how long one step communicates, and how much of that no computation hides."""

import warnings
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

Span = tuple[float, float]
_BEGINNING = "ftsup: step begins"
_COMPUTING = ("aten::", "Torch-Compiled Region", "CompiledFunction")


class CommunicationProfile:
    """Starting and stopping are slow, and are apart so that the step can run outside a phase."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"

    def start(self) -> None:
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])]
        self._profile = profile(activities=activities)
        with warnings.catch_warnings(action="ignore"):
            self._profile.start()
        # A rank whose profiler starts late would count as communication on the others.
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1, device=self._device))
        self._wait()
        with record_function(_BEGINNING):
            pass

    def stop(self) -> dict[str, float]:
        self._wait()
        self._profile.stop()
        assert self._profile.profiler is not None
        recorded = self._profile.profiler.kineto_results
        assert recorded is not None
        # `events()` would build a tree of them, which takes several times as long as the step.
        events = recorded.events()
        del self._profile
        beginning = next(event for event in events if event.name() == _BEGINNING)
        began_ns, thread = beginning.start_ns(), beginning.start_thread_id()
        communication, computation = [], []
        for event in events:
            name = event.name()
            span = ((event.start_ns() - began_ns) / 1e9, (event.end_ns() - began_ns) / 1e9)
            if span[0] < 0:
                continue
            if not self._on_gpu:
                if name.startswith("gloo:"):
                    communication.append(span)
                elif event.start_thread_id() == thread and name.startswith(_COMPUTING):
                    computation.append(span)
            elif event.device_type().name == "CUDA" and not event.is_user_annotation():
                (communication if name.startswith("nccl") else computation).append(span)
        total_s = covered(communication)
        exposed_s = covered(communication + computation) - covered(computation)
        return {"comm_s": total_s, "comm_exposed_s": min(max(exposed_s, 0.0), total_s)}

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._device)


def covered(spans: Iterable[Span]) -> float:
    """The length of the spans' union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
