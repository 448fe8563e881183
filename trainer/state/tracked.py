"""Everything that a script tracks, captured and restored as one."""

import weakref
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ftsup.protocol.errors import DoNotRetry
from ftsup.trainer.state import adapters
from ftsup.trainer.state.codec import StatePath, Tensors, UnsavableState
from ftsup.trainer.state.layout import (
    RESERVED,
    STATE_FORMAT,
    Plan,
    RankState,
    Role,
    Traits,
    Values,
    local_part,
    make_plan,
)
from ftsup.trainer.state.loader import Loader
from ftsup.trainer.state.objects import (
    DataLoaderAdapter,
    GeneratorState,
    GlobalRandomness,
    StatefulAdapter,
)
from ftsup.trainer.state.saved import SavedState, StateMismatch


@dataclass
class Capture:
    """The state as it is now. The tensors are the live ones."""

    plan: Plan
    tensors: list[torch.Tensor]
    objects: dict[str, Any]

    def sources(self) -> list[torch.Tensor]:
        """The data of each of the plan's pieces."""
        return [piece.source(self.tensors) for piece in self.plan.pieces]


class TrackedState:
    def __init__(self, rank: int, world_size: int, device: torch.device) -> None:
        self.rank, self.world_size, self.device = rank, world_size, device
        self.objects: dict[str, Any] = {}
        self._adapters: dict[str, adapters.Adapter] = {}
        self._planned: tuple[object, Plan] | None = None
        # Scripts often track the model inside a DDP wrapper, which holds no trace of that.
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._watching = register_module_module_registration_hook(self._note_wrapper)

    def _note_wrapper(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel):
            self._wrappers.add(parent)

    def add(self, name: str, value: Any) -> None:
        if name == RESERVED or self.objects.get(name, value) is not value:
            raise DoNotRetry(f"the name {name!r} is taken; track this object under another")
        if not isinstance(value, GeneratorState.KINDS):
            for method in ("state_dict", "load_state_dict"):
                if not callable(getattr(value, method, None)):
                    raise UnsavableState(
                        f"cannot track {name}: a {type(value).__qualname__} has no {method}()"
                    )
        self.objects[name] = value
        if (inner := adapters.local_optimizer(value)) is not None:
            self.add(f"{name}_shard", inner)

    @property
    def modules(self) -> list[nn.Module]:
        return [value for value in self.objects.values() if isinstance(value, nn.Module)]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [value for value in self.objects.values() if isinstance(value, Optimizer)]

    def trained_parameters(self) -> list[torch.Tensor]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    def seal(self) -> None:
        """No more objects will be added."""
        self._watching.remove()
        for name, value in self.objects.items():
            for key, parameter in value.named_parameters() if isinstance(value, nn.Module) else ():
                if nn.parameter.is_lazy(parameter):
                    raise UnsavableState(
                        f"cannot save {name}.{key}: it is lazy; run one forward pass first"
                    )
        found = {
            name: adapters.ModuleAdapter(name, value)
            for name, value in self.objects.items()
            if isinstance(value, nn.Module)
        }
        self._adapters.update(found)
        for name, value in self.objects.items():
            if isinstance(value, Optimizer) and adapters.OptimizerAdapter.suits(value):
                names = _parameter_names(value, found)
                self._adapters[name] = adapters.OptimizerAdapter(name, value, names)
            elif isinstance(value, GeneratorState.KINDS):
                generator = GeneratorState(value)
                self._adapters[name] = StatefulAdapter(name, generator)
            elif DataLoaderAdapter.suits(value):
                self._adapters[name] = DataLoaderAdapter(name, value)
            elif name not in found:
                self._adapters[name] = StatefulAdapter(name, value)
        # Last, since loading another object may draw random numbers.
        randomness = GlobalRandomness(self.device)
        self._adapters[RESERVED] = StatefulAdapter(RESERVED, randomness)

    def capture(self, alone: bool = False) -> Capture:
        tensors: Tensors = {}
        objects = {
            name: _capture(name, adapter, tensors) for name, adapter in self._adapters.items()
        }
        live = list(tensors.values())
        if alone:
            plan = make_plan(tensors, self._traits(tensors), self.rank, self.world_size, alone)
            return Capture(plan, live, objects)
        first: dict[int, int] = {}
        # The plan holds while names, shapes, types and ties stay the same.
        signature = (
            list(tensors),
            [(t.shape, t.dtype, first.setdefault(id(t), at)) for at, t in enumerate(live)],
        )
        if self._planned is None or self._planned[0] != signature:
            plan = make_plan(tensors, self._traits(tensors), self.rank, self.world_size)
            self._planned = signature, plan
        return Capture(self._planned[1], live, objects)

    def _traits(self, tensors: Tensors) -> list[Traits]:
        replicated = self._replicated_parameters()
        trained = {id(parameter) for parameter in self.trained_parameters()}
        shards = [adapters.local_optimizer(optimizer) for optimizer in self.optimizers]
        for optimizer in self.optimizers:
            alike = adapters.OptimizerAdapter.suits(optimizer) and optimizer not in shards
            for parameter, state in optimizer.state.items():
                if alike and id(parameter) in replicated:
                    replicated.update(id(value) for value in state.values())

        def role(path: StatePath, tensor: torch.Tensor) -> Role:
            owner = self.objects.get(str(path[0]))
            if isinstance(owner, Optimizer):
                return "trained" if path[1] in ("state", "parameters") else "buffer"
            if not isinstance(owner, nn.Module):
                return "other"
            if id(tensor) in trained:
                return "trained"
            # Frozen parameters and buffers may rightly hold infinities, as attention masks do.
            return "weight" if tensor.requires_grad else "buffer"

        return [Traits(role(*entry), id(entry[1]) in replicated) for entry in tensors.items()]

    def _replicated_parameters(self) -> set[int]:
        nested = [each for module in self.modules for each in module.modules()]
        wrappers = {*self._wrappers, *(m for m in nested if isinstance(m, DistributedDataParallel))}
        return {
            id(parameter)
            for wrapper in wrappers
            if wrapper.process_group.size() == self.world_size
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }

    def expected_bytes(self) -> int:
        """This rank's share of a snapshot, allowing for Adam's state where there is none yet."""
        replicated = self._replicated_parameters()
        to_come = sum(
            2
            * local_part(parameter).nbytes
            // (self.world_size if id(parameter) in replicated else 1)
            for optimizer in self.optimizers
            if not optimizer.state
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        )
        return self.capture().plan.total_bytes + to_come

    @torch.no_grad()
    def copy_to_host(self) -> SavedState:
        """A private copy, with which this rank alone can undo a warm-up."""
        capture = self.capture(alone=True)
        # Through msgpack and back, so that the values have the form that they have when saved.
        values = msgspec.msgpack.encode(Values(capture.objects))
        own = RankState(
            STATE_FORMAT, capture.plan.layout.refs, msgspec.msgpack.decode(values, type=Values)
        )
        saved = SavedState([own] * self.world_size)
        for piece, source in zip(capture.plan.pieces, capture.sources(), strict=True):
            saved.add_chunk(piece.chunk, source.to("cpu", copy=True).detach)
        return saved

    @torch.no_grad()
    def restore(self, saved: SavedState) -> Values:
        own = saved.ranks[self.rank % len(saved.ranks)]
        if differing := own.values.objects.keys() ^ self._adapters.keys():
            raise StateMismatch(
                f"the script tracks other objects than were saved: {', '.join(sorted(differing))} "
                "is on one side only. Track the same names as before, or start a new run"
            )
        for module in self.modules:
            module.zero_grad(set_to_none=True)
        for parameter in self.trained_parameters():
            parameter.grad = None
        loader = Loader(saved, own, self.device)
        for name, adapter in self._adapters.items():
            # A rank that is new to the job keeps its own random numbers.
            if name != RESERVED or self.rank < len(saved.ranks):
                adapter.restore(own.values.objects[name], loader)
        return own.values


def _capture(name: str, adapter: adapters.Adapter, tensors: Tensors) -> Any:
    try:
        return adapter.capture(tensors)
    except RecursionError:
        raise UnsavableState(f"cannot save {name}: its state_dict() contains itself") from None


def _parameter_names(
    optimizer: Optimizer, modules: dict[str, adapters.ModuleAdapter]
) -> dict[int, str]:
    """Names within the model, prefixed with the model's own where there are several."""
    wanted = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    found: dict[int, tuple[str, str]] = {}
    for owner, adapter in modules.items():
        for name, parameter in adapter.named_parameters():
            if id(parameter) in wanted:
                found.setdefault(id(parameter), (owner, name))
    several = len({owner for owner, _ in found.values()}) > 1
    return {key: f"{owner}.{name}" if several else name for key, (owner, name) in found.items()}
