"""Builds the model and its optimizer on this rank, under DDP or FSDP2."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from ftsup.protocol.train_config import TrainConfig
from ftsup.trainer import compile_cache
from ftsup.trainer.data.hub import cache_dir
from ftsup.trainer.gpt2 import weights
from ftsup.trainer.gpt2.execution import Execution, choose
from ftsup.trainer.gpt2.model import GPT
from ftsup.trainer.gpt2.recipe import Recipe


def execution_on(recipe: Recipe, device: torch.device) -> Execution:
    """Every rank must call this, and all get the same answer."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    if device.type != "cuda":
        return choose(recipe, "cpu", world_size, None)
    properties = torch.cuda.get_device_properties(device)
    weakest = torch.tensor([properties.total_memory, properties.major], device=device)
    if world_size > 1:
        dist.all_reduce(weakest, dist.ReduceOp.MIN)
    memory_bytes, major = weakest.tolist()
    return choose(recipe, "cuda", world_size, memory_bytes, has_bf16=major >= 8)


def configure_torch(train: TrainConfig, rank: int) -> None:
    torch.manual_seed((train.seed * 1_000_003 + rank) % 2**63)  # Dropout differs by rank.
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def build_model(
    recipe: Recipe, how: Execution, device: torch.device, resuming: bool = False
) -> nn.Module:
    """No rank ever holds more of the weights than it keeps."""
    with torch.device("meta"):
        model = GPT(recipe.shape, recipe.train.dropout, how.recompute)
    if how.compile:
        _compile(model)
    if how.sharded and dist.is_initialized():
        _shard(model, how)
    model.to_empty(device=device)
    if resuming:
        weights.clear(model)
    elif recipe.train.init_from is not None:
        weights.load_pretrained(model, recipe.train.init_from)
    else:
        weights.initialise(model, recipe.train.seed)
    if how.sharded or not dist.is_initialized():
        return model
    # All ranks have made the same weights, so there is nothing to broadcast.
    return DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True)


def _shard(model: GPT, how: Execution) -> None:
    mesh = init_device_mesh(how.device, (how.world_size,))
    precision = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if how.bf16 else None,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,
    )
    for block in model.h:
        fully_shard(
            block, mesh=mesh, mp_policy=precision, reshard_after_forward=not how.keep_gathered
        )
    fully_shard(model, mesh=mesh, mp_policy=precision, reshard_after_forward=False)


def _compile(model: GPT) -> None:
    """All blocks share one compiled graph, and DDP's and FSDP2's hooks run between them."""
    # torch's default is a folder in /tmp, which a reboot would empty.
    chosen = os.environ.get(compile_cache.VARIABLE)
    if chosen is None or compile_cache.is_default(chosen):
        os.environ[compile_cache.VARIABLE] = str(cache_dir("compiled"))
    torch._dynamo.config.optimize_ddp = False
    for block in model.h:
        block.forward = torch.compile(block.forward, dynamic=False)
    model.loss = torch.compile(model.loss, dynamic=False)  # type: ignore[method-assign]


class _ShardAdamW(torch.optim.AdamW):
    """Updates local shards directly. Planning that through DTensor is half of a rank's start."""

    def _init_group(self, group: dict[str, Any], *lists: list[torch.Tensor]) -> Any:
        has_complex = super()._init_group(group, *lists)  # type: ignore[no-untyped-call]
        for tensors in lists:
            tensors[:] = map(weights.local, tensors)
        return has_complex


def build_optimizer(model: nn.Module, train: TrainConfig) -> torch.optim.AdamW:
    """Matrices in the first group, which decays; biases and gains in the second."""
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    betas = (train.beta1, train.beta2)
    return _ShardAdamW(groups, betas=betas, weight_decay=train.weight_decay, fused=True)
