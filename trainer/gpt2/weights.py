"""A model's first weights. Each rank makes only the rows that it holds."""

import math
from collections.abc import Iterator

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ftsup.protocol.errors import UsageError
from ftsup.trainer.gpt2.model import GPT
from ftsup.trainer.gpt2.pretrained import is_transposed, open_pretrained
from ftsup.trainer.gpt2.shape import Shape

# Every band of this many rows has its own seed, so a weight is the same however it is sharded.
BAND_ROWS = 128


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def own_rows(model: nn.Module) -> Iterator[tuple[str, Tensor, int]]:
    """Each parameter's name, the rows that this rank holds, and the number of the first."""
    for name, parameter in model.named_parameters():
        first = 0
        if isinstance(parameter, DTensor):
            mesh = parameter.device_mesh
            first = mesh.get_local_rank() * math.ceil(parameter.size(0) / mesh.size())
        yield name, local(parameter.detach()), first


@torch.no_grad()
def initialise(model: GPT, seed: int) -> None:
    """GPT-2's initialisation, drawn on the CPU so that it is the same on any device."""
    generator = torch.Generator()
    for name, rows, first in own_rows(model):
        if rows.dim() == 1:
            rows.fill_(1.0 if name.endswith("weight") else 0.0)
            continue
        std = 0.02
        if name.endswith("c_proj.weight"):
            std /= math.sqrt(2 * model.shape.n_layer)
        end = first + len(rows)
        for top in range(first - first % BAND_ROWS, end, BAND_ROWS):
            generator.manual_seed(xxhash.xxh3_64_intdigest(f"{seed} {name} {top}".encode()))
            band = torch.empty(BAND_ROWS, rows.size(1)).normal_(0, std, generator=generator)
            start, stop = max(top, first), min(top + BAND_ROWS, end)
            rows[start - first : stop - first] = band[start - top : stop - top]


@torch.no_grad()
def load_pretrained(model: GPT, source: str) -> None:
    pretrained = open_pretrained(source)
    if pretrained.shape != model.shape:
        raise UsageError(
            f"{source} is {pretrained.shape}, and the settings ask for {model.shape}; leave the "
            "sizes out of the config file"
        )
    for name, rows, first in own_rows(model):
        if not len(rows):
            continue
        path, key = pretrained.tensors[name]
        mine = slice(first, first + len(rows))
        with safe_open(path, "pt") as file:
            stored = file.get_slice(key)
            rows.copy_(stored[:, mine].T if is_transposed(name) else stored[mine])


@torch.no_grad()
def clear(model: GPT) -> None:
    """For a model whose weights are about to be restored: finite, and nothing more."""
    for _, rows, _ in own_rows(model):
        rows.zero_()


def check_weights(shape: Shape, weights: dict[str, Tensor]) -> None:
    expected = shape.tensors()
    found = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(expected.keys() | found.keys()):
        if found.get(name) != expected.get(name):
            raise UsageError(
                f"the checkpoint does not fit the run's config.toml: {name} is "
                f"{found.get(name, 'missing')} and should be {expected.get(name, 'absent')}; put "
                "back the settings that the run was trained with"
            )
