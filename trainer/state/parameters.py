"""One name for each parameter of the tracked models and optimizers, kept up to date."""

from collections.abc import Iterable
from typing import Any

import torch

from ftsup.trainer.state.adapters import ModuleAdapter
from ftsup.trainer.state.changes import identical, shares_memory
from ftsup.trainer.state.layout import local_part


class Parameters:
    def __init__(self, modules: dict[str, ModuleAdapter], optimizers: dict[str, Any]) -> None:
        self._modules, self._optimizers = modules, optimizers
        self._seen: list[object] = [None]
        self._by_memory: dict[int, torch.Tensor] = {}
        self.version = 0
        """Goes up whenever a name or a group has changed."""
        self.names: dict[int, str] = {}
        """By id: the tracked name of its model or optimizer, and its name within that."""
        self.named: dict[str, torch.Tensor] = {}
        self.in_models: dict[int, list[tuple[str, str]]] = {}
        """By id: each model that has it, and its name there."""
        self.refresh()
        self.first, self.first_names = self.named, self.names
        """The same, as they were at the start."""

    def refresh(self, models_too: bool = True) -> None:
        """Looking at an FSDP2 model that is in mid-step would reshard it."""
        models = self._modules.values()
        seen = [each.refresh() for each in models] if models_too else self._seen[: len(models)]
        for optimizer in self._optimizers.values():
            for group in optimizer.param_groups:
                seen += (group, *group["params"])
        if identical(seen, self._seen):
            return
        self._seen, self.version = seen, self.version + 1
        self.names, self.named, self.in_models = {}, {}, {}
        for owner, adapter in self._modules.items():
            for name, parameter in adapter.named_parameters():
                self.in_models.setdefault(id(parameter), []).append((owner, name))
                self._add(f"{owner}.{name}", parameter)
        for owner, optimizer in self._optimizers.items():
            for number, group in enumerate(optimizer.param_groups):
                for index, tensor in enumerate(group["params"]):
                    self._add(f"{owner}.{place_name(number, index)}", tensor)

    def has(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self.names

    def has_memory_of(self, tensor: torch.Tensor) -> bool:
        """Whether it is a view of a parameter, or a parameter is one of it."""
        if not shares_memory(tensor) or not tensor.numel():
            return False
        address = tensor.untyped_storage().data_ptr()
        known = self._by_memory.get(address)
        # An activation is often a view, and must not cost a look at every parameter.
        if (known is None and tensor.grad_fn is None) or (
            known is not None and _memory_of(known) != address
        ):
            self._by_memory = {_memory_of(each): each for each in self.named.values()}
        return address in self._by_memory

    def _add(self, name: str, parameter: torch.Tensor) -> None:
        if id(parameter) not in self.names:
            self.names[id(parameter)], self.named[name] = name, parameter


def _memory_of(parameter: torch.Tensor) -> int:
    return 0 if parameter.is_sparse else local_part(parameter).untyped_storage().data_ptr()


def place_name(group: int, index: int) -> str:
    """For a parameter that belongs to no tracked model."""
    return f"group{group}.{index}"


def parameters_of(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    return [each for one in optimizers for group in one.param_groups for each in group["params"]]
