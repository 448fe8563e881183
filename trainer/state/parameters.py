"""One name for each parameter of the tracked models and optimizers, kept up to date."""

from collections.abc import Iterable
from typing import Any

import torch

from ftsup.trainer.state.adapters import ModuleAdapter
from ftsup.trainer.state.changes import identical


class Parameters:
    def __init__(self, modules: dict[str, ModuleAdapter], optimizers: dict[str, Any]) -> None:
        self._modules, self._optimizers = modules, optimizers
        self._seen: list[object] = [None]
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

    def _add(self, name: str, parameter: torch.Tensor) -> None:
        if id(parameter) not in self.names:
            self.names[id(parameter)], self.named[name] = name, parameter


def place_name(group: int, index: int) -> str:
    """For a parameter that belongs to no tracked model."""
    return f"group{group}.{index}"


def parameters_of(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    return [each for one in optimizers for group in one.param_groups for each in group["params"]]
