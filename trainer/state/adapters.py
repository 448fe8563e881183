"""How models and optimizers give up their state and take it back.

They are read directly rather than through `state_dict()`. That is many times
faster, which a snapshot after every step needs, and it avoids what `load_state_dict` does to an
optimizer: aliasing the source, and casting the state to the parameter's type.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ftsup.trainer.state.codec import StatePath, Tensors, decode, encode
from ftsup.trainer.state.loader import Loader
from ftsup.trainer.state.saved import StateMismatch

# The attributes under which torch.compile and activation checkpointing keep what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class Adapter(Protocol):
    def capture(self, tensors: Tensors) -> Any:
        """Add the live tensors, uncopied, and return the rest in the codec's form."""

    def restore(self, data: Any, loader: Loader) -> None: ...


def clean_name(root: nn.Module, name: str) -> str:
    """A state_dict key as it would be without DDP, torch.compile or checkpoint wrappers."""
    parts, module = [], root
    for part in name.split("."):
        unwraps = isinstance(module, DistributedDataParallel) and part == "module"
        if not unwraps and part not in _WRAPPED:
            parts.append(part)
        child = getattr(module, part, None)
        module = child if isinstance(child, nn.Module) else module
    return ".".join(parts)


class ModuleAdapter:
    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module = name, module
        self._scan()

    def _scan(self) -> None:
        """Find where each entry of the state_dict lives, so that later reads can skip it."""
        # With FSDP2 this also puts the sharded parameters back after a forward pass.
        entries = self.module.state_dict(keep_vars=True)
        self._tables: list[dict[str, Any]] = [
            table
            for module in self.module.modules()
            for table in (module._parameters, module._buffers, module._modules)
        ]
        self._members = self._current_members()
        self._paths = {key: (self.name, clean_name(self.module, key)) for key in entries}
        live = {id(tensor) for tensor in (*self.module.parameters(), *self.module.buffers())}
        # Extra state and hooks that compute their entries need the slow way.
        self._direct = all(id(value) in live for value in entries.values())
        self._tensors: Tensors = {self._paths[key]: entries[key] for key in entries if self._direct}

    def _current_members(self) -> list[int]:
        return [id(member) for table in self._tables for member in table.values()]

    def _refresh(self) -> None:
        if self._current_members() != self._members:
            self._scan()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        self._refresh()
        for key, parameter in self.module.named_parameters():
            yield clean_name(self.module, key), parameter

    def capture(self, tensors: Tensors) -> Any:
        self._refresh()
        if self._direct:
            tensors.update(self._tensors)
            return None
        entries = self.module.state_dict(keep_vars=True)
        cleaned = {clean_name(self.module, key): value for key, value in entries.items()}
        return encode(cleaned, (self.name,), tensors)

    def restore(self, data: Any, loader: Loader) -> None:
        self._refresh()
        if data is None and self._direct:
            self._check_names({path[1] for path in loader.paths(self.name)})
            for path, tensor in self._tensors.items():
                loader.fill(path, tensor)
            return
        entries = self.module.state_dict()
        likes = {clean_name(self.module, key): value for key, value in entries.items()}

        def staged(path: StatePath) -> torch.Tensor:
            return loader.create(path, like=likes.get(str(path[1])), on_host=True)

        if data is None:
            saved = {path[1]: staged(path) for path in loader.paths(self.name)}
        else:
            saved = decode(data, staged)
        self._check_names(set(saved))
        for key in entries:
            entries[key] = saved[clean_name(self.module, key)]
        self.module.load_state_dict(entries)

    def _check_names(self, saved: set[str | int]) -> None:
        if differing := saved ^ {path[1] for path in self._paths.values()}:
            names = ", ".join(sorted(map(str, differing))[:5])
            raise StateMismatch(
                f"{self.name} is not the model that was saved: only one of them has {names}. "
                "Undo the change, or start a new run"
            )


def local_optimizer(value: object) -> Optimizer | None:
    """Where a ZeroRedundancyOptimizer keeps this rank's share of the state."""
    inner = getattr(value, "optim", None) if hasattr(value, "consolidate_state_dict") else None
    return inner if isinstance(inner, Optimizer) else None


class OptimizerAdapter:
    """Keyed by parameter name, as `torch.distributed.checkpoint.state_dict` does it."""

    def __init__(self, name: str, optimizer: Optimizer, names: dict[int, str]) -> None:
        """`names` has the parameters of tracked models. Any other is saved with the optimizer."""
        self.name, self.optimizer, self._names = name, optimizer, names

    @staticmethod
    def suits(optimizer: Optimizer) -> bool:
        """False for optimizers that keep state elsewhere than in `state` and `param_groups`."""
        kind = type(optimizer)
        return local_optimizer(optimizer) is not None or (
            kind.state_dict is Optimizer.state_dict
            and kind.load_state_dict is Optimizer.load_state_dict
            and not optimizer._optimizer_state_dict_post_hooks
        )

    def _groups(self) -> list[dict[str, torch.Tensor]]:
        return [
            {
                self._names.get(id(parameter)) or f"group{number}.{index}": parameter
                for index, parameter in enumerate(group["params"])
            }
            for number, group in enumerate(self.optimizer.param_groups)
        ]

    def capture(self, tensors: Tensors) -> Any:
        other: dict[str, dict[str, Any]] = {}
        groups = []
        for group, named in zip(self.optimizer.param_groups, self._groups(), strict=True):
            groups.append({**group, "params": list(named)})
            for name, parameter in named.items():
                if id(parameter) not in self._names:
                    tensors[self.name, "parameters", name] = parameter
                # A parameter that never got a gradient has no state.
                for key, value in self.optimizer.state.get(parameter, {}).items():
                    if isinstance(value, torch.Tensor):
                        tensors[self.name, "state", name, key] = value
                    else:
                        other.setdefault(name, {})[key] = value
        return encode({"state": other, "param_groups": groups}, (self.name,), tensors)

    def restore(self, data: Any, loader: Loader) -> None:
        groups, state = self._groups(), self.optimizer.state
        parameters = {name: parameter for named in groups for name, parameter in named.items()}

        def nested(path: StatePath) -> torch.Tensor:
            return loader.create(path, like=parameters.get(str(path[2])))

        saved = decode(data, nested)
        if [group["params"] for group in saved["param_groups"]] != [list(g) for g in groups]:
            raise StateMismatch(
                f"{self.name} has other parameters or groups than the optimizer that was saved. "
                "Undo the change, or start a new run"
            )
        # Tensors that a warm-up left are filled in place, so restoring needs no more memory.
        leftovers = dict(state)
        state.clear()
        for path in loader.paths(self.name):
            if path[1] == "parameters":
                loader.fill(path, parameters[str(path[2])])
            elif len(path) == 4 and path[1] == "state":
                parameter, key = parameters[str(path[2])], path[3]
                reuse = leftovers.get(parameter, {}).pop(key, None)
                state[parameter][key] = loader.create(path, like=parameter, reuse=reuse)
        for name, values in saved["state"].items():
            state[parameters[name]].update(values)
        for group, saved_group in zip(
            self.optimizer.param_groups, saved["param_groups"], strict=True
        ):
            del saved_group["params"]
            for key, value in saved_group.items():
                if isinstance(group.get(key), torch.Tensor) and isinstance(value, torch.Tensor):
                    group[key].copy_(value)
                else:
                    group[key] = value
