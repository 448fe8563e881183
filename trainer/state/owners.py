"""How to read and write the plain attributes of each kind of object.

A name in brackets, such as `(hooks)`, stands for something that is watched but can never be saved.
"""

from collections.abc import Collection
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.prune import BasePruningMethod

from ftsup.trainer.state.changes import Baseline
from ftsup.trainer.state.optimizers import NOT_STATE
from ftsup.trainer.state.parameters import Parameters

ABSENT = object()
NEVER_SET = Baseline(ABSENT)
# A larger tensor that is still part of a graph is an activation, kept for a look at it.
_ACTIVATION_BYTES = 1 << 20
_MODULE_OWN = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = [name for name in sorted(_MODULE_OWN) if name.endswith("_hooks")]
# Both follow from an RNN's parameters, and it renews them by itself.
_DERIVED = {"_flat_weights", "_flat_weight_refs"}
_TENSOR_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class Owner:
    """An object whose attributes are watched."""

    is_new = False
    """Training has made it, so all its attributes count as changed."""

    def __init__(self, value: Any, ignored: Collection[str] = ()) -> None:
        self.value, self._ignored = value, ignored
        self._slots = [name for kind in type(value).__mro__ for name in _slots_of(kind)]
        self.baselines: dict[str, Baseline] = {}

    def tables(self) -> list[Any] | None:
        """Live collections that hold all the attributes, if there are such."""
        return None if self._slots else [getattr(self.value, "__dict__", {}).values()]

    def read(self) -> dict[str, Any]:
        found = {
            name: getattr(self.value, name) for name in self._slots if hasattr(self.value, name)
        }
        found |= getattr(self.value, "__dict__", {})
        return {name: value for name, value in found.items() if name not in self._ignored}

    def write(self, name: str, value: Any) -> None:
        if value is not ABSENT:
            object.__setattr__(self.value, name, value)
        elif name in self.read():
            object.__delattr__(self.value, name)

    def is_state(self, name: str, value: Any) -> bool:
        in_a_graph = isinstance(value, torch.Tensor) and value.grad_fn is not None
        return not in_a_graph or value.nbytes <= _ACTIVATION_BYTES

    def changed(self) -> dict[str, Any]:
        now = dict.fromkeys(self.baselines, ABSENT) | self.read()
        return {
            name: value
            for name, value in now.items()
            if not self.baselines.get(name, NEVER_SET).matches(value) and self.is_state(name, value)
        }


def _slots_of(kind: type) -> list[str]:
    slots = vars(kind).get("__slots__", ())
    return [name for name in ([slots] if isinstance(slots, str) else slots) if name[:2] != "__"]


class ModuleOwner(Owner):
    """Non-persistent buffers count as attributes."""

    def __init__(self, module: nn.Module) -> None:
        self.value, self.baselines = module, {}
        self._class = type(module)

    def tables(self) -> list[Any] | None:
        module = self.value
        tables = vars(module), module._buffers, module._forward_hooks, module._forward_pre_hooks
        return [table.values() for table in tables]

    def read(self) -> dict[str, Any]:
        module, own = self.value, vars(self.value)
        found = {name: own[name] for name in own if name not in _MODULE_OWN}
        for name in module._non_persistent_buffers_set & module._buffers.keys():
            found[name] = module._buffers[name]
        hooks = [hook for name in _HOOKS for hook in own[name].values()]
        if hooks := [hook for hook in hooks if not isinstance(hook, BasePruningMethod)]:
            found["(hooks)"] = tuple(hooks)
        if type(module) is not self._class:
            found["(class)"] = type(module)
        return {name: value for name, value in found.items() if name not in _DERIVED}

    def write(self, name: str, value: Any) -> None:
        if name in self.value._non_persistent_buffers_set and name in self.value._buffers:
            self.value._buffers[name] = None if value is ABSENT else value
        elif value is ABSENT:
            vars(self.value).pop(name, None)
        else:
            vars(self.value)[name] = value

    def is_state(self, name: str, value: Any) -> bool:
        # The next round of pruning ranks the masked weights of the latest forward pass.
        return f"{name}_orig" in self.value._parameters or super().is_state(name, value)


class OptimizerOwner(Owner):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, NOT_STATE)
        # torch's own classes keep nothing but caches in their attributes.
        self._is_custom = not type(optimizer).__module__.startswith("torch.")
        own = getattr(optimizer, "__dict__", {})
        self._hooks = [own.get(f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]

    def tables(self) -> list[Any] | None:
        tables = super().tables()
        return tables and [*tables, *(each.values() for each in self._hooks)]

    def read(self) -> dict[str, Any]:
        hooks = tuple(hook for each in self._hooks for hook in each.values())
        return (super().read() if self._is_custom else {}) | ({"(hooks)": hooks} if hooks else {})


class ParametersOwner(Owner):
    """What the script has put on parameters themselves, such as a mask or a gradient hook."""

    value: Parameters

    def tables(self) -> list[Any] | None:
        return None

    def read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for parameter in self.value.named.values():
            own, hooks = vars(parameter), _TENSOR_HOOKS(parameter)
            if (own or any(hooks)) and not isinstance(parameter, DTensor):
                # Pruning renames a parameter. torch and its compiler set private attributes.
                name = self.value.first_names.get(id(parameter)) or self.value.names[id(parameter)]
                found |= {f"{name}.{key}": each for key, each in own.items() if key[0] != "_"}
                every = [hook for each in hooks for hook in (each or {}).values()]
                if foreign := [hook for hook in every if not hasattr(hook, "is_ftsups")]:
                    found[f"{name} (hooks)"] = tuple(foreign)
        return found

    def write(self, name: str, value: Any) -> None:
        name, _, key = name.rpartition(".")
        parameter = self.value.first.get(name, self.value.named.get(name))
        if parameter is not None and value is ABSENT:
            vars(parameter).pop(key, None)
        elif parameter is not None:
            vars(parameter)[key] = value
