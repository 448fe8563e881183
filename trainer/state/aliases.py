"""Parameters and buffers that began in memory shared with another tensor, and have left it.

A teacher made by `a.data = b.data` is one. A restore fills tensors in place, so it must first part
them again, or it would write into both.
"""

import weakref
from typing import Any

import torch

from ftsup.trainer.state.adapters import ModuleAdapter
from ftsup.trainer.state.changes import shares_memory
from ftsup.trainer.state.codec import Tensors


class AliasAdapter:
    def __init__(self, model: ModuleAdapter) -> None:
        self._model = model
        live = model.live
        self._shared = {key: (each, each.data) for key, each in live.items() if shares_memory(each)}
        """With a view of where each began."""
        self._buffers = {key: weakref.ref(live[key]) for key in model.buffer_places}

    def _replaced(self) -> list[str]:
        live = self._model.live
        return [key for key, old in self._buffers.items() if key in live and live[key] is not old()]

    def _moved(self) -> list[str]:
        pairs = self._shared.items()
        return [key for key, (each, first) in pairs if each.data_ptr() != first.data_ptr()]

    def capture(self, tensors: Tensors) -> Any:
        moved, replaced = self._moved(), self._replaced()
        return {"moved": moved, "replaced": replaced} if moved or replaced else None

    def restore(self, data: Any, loader: object) -> None:
        moved, replaced = (set((data or {}).get(kind, ())) for kind in ("moved", "replaced"))
        for key in (moved & self._shared.keys()) ^ set(self._moved()):
            tensor, first = self._shared[key]
            tensor.data = tensor.data.clone() if key in moved else first
        places = self._model.buffer_places
        for key in (replaced | set(self._replaced())) & places.keys() & self._buffers.keys():
            table, name = places[key]
            first_buffer: torch.Tensor | None = None if key in replaced else self._buffers[key]()
            # What a warm-up has put there may be a view of its batch.
            table[name] = table[name].detach().clone() if first_buffer is None else first_buffer
        self._model.refresh()
