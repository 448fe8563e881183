"""Cheap copies of a run's state, for seeking in a replay and for the cache of a long log."""

import copy
from array import array
from collections import deque
from typing import TYPE_CHECKING, Self

from ftsup.protocol.incident import Incident
from ftsup.protocol.timeline import Timeline

if TYPE_CHECKING:
    from ftsup.protocol.fold import Series


class Copyable:
    """The part of `RunState` that knows which of its fields a copy may share."""

    timeline: Timeline
    losses: "Series"
    metrics: "dict[str, Series]"
    step_ends: "array[float]"
    step_times: "array[float]"
    _stalls: "array[float]"
    incidents: list[Incident]
    _recovering: list[Incident]
    _payer: Incident | None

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
        own = {id(each): copy.copy(each) for each in (*self._recovering, self._payer) if each}
        if own:
            twin.incidents = [own.get(id(each), each) for each in self.incidents]
            twin._recovering = [own[id(each)] for each in self._recovering]
            twin._payer = own.get(id(self._payer))
        return twin
