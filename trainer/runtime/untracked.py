"""Finds objects in this process that hold training state, and that the script does not track."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from ftsup.trainer.state.changes import instances_of
from ftsup.trainer.state.notices import Notices

_PARTS_DEPTH = 3


def covered_by(tracked: Iterable[object]) -> set[int]:
    """A tracked object usually saves its parts, as a chain of schedulers does."""
    found, covered = list(tracked), set()
    for _ in range(_PARTS_DEPTH):
        covered |= set(map(id, found))
        parts = [part for each in found for part in _parts_of(each)]
        found = [*parts, *(item for part in parts for item in _items_of(part))]
        found = [each for each in found if id(each) not in covered]
    return covered | set(map(id, found))


def _parts_of(value: object) -> Iterable[object]:
    if isinstance(value, nn.Module):
        return [*value.modules(), *value.parameters()]
    # A scheduler refers to its optimizer, but does not save it.
    parts = getattr(value, "__dict__", {}) if hasattr(type(value), "state_dict") else {}
    is_scheduler = isinstance(value, LRScheduler)
    return [part for part in parts.values() if not (is_scheduler and isinstance(part, Optimizer))]


def _items_of(value: Any) -> Iterable[object]:
    if type(value) not in (list, tuple, dict) or len(value) > 256:
        return ()
    return value.values() if type(value) is dict else value


def untracked_state(tracked: Iterable[object], saved_parameters: Iterable[int]) -> list[Any]:
    """Those that are certain to be in use, after a first step."""
    covered = covered_by(tracked) | set(saved_parameters)

    def look() -> list[Any]:
        kinds = (Optimizer, LRScheduler, torch.amp.GradScaler, AveragedModel, _NormBase)
        found = [each for each in instances_of(kinds) if id(each) not in covered]
        # An average or a chain of schedulers stands for its parts.
        parts = {key for each in found for key in covered_by([each]) - {id(each)}}
        return [each for each in found if id(each) not in parts and _is_in_use(each, covered)]

    if not look():
        return []
    # It may be one that the script has let go of.
    gc.collect()
    return look()


def _is_in_use(value: Any, covered: set[int]) -> bool:
    if isinstance(value, Optimizer):
        groups = getattr(value, "param_groups", ())
        unsaved = any(id(each) not in covered for group in groups for each in group["params"])
        has_state = any(getattr(value, "state", {}).values())
        return has_state or (unsaved and getattr(value, "_opt_called", False))
    if isinstance(value, torch.amp.GradScaler):
        return value.is_enabled() and value._scale is not None
    if isinstance(value, _NormBase):
        return value.training and value.track_running_stats and bool(value.num_batches_tracked)
    return True


def warn_of_untracked(found: Iterable[object], notices: Notices) -> None:
    for kind in sorted({type(each).__name__ for each in found}):
        notices.add(
            f"untracked {kind}",
            f"the script uses a {kind} that is not tracked, so a recovery would start it afresh "
            "and may change the result. Make it before job.steps(), and pass it, or the model "
            "that has it, to job.track()",
        )
