"""A 2 by 2 mesh, used for FSDP2 over tensor parallelism and for hybrid sharding. Sizes are odd."""

import hashlib
import os
import time
from glob import glob

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ftsup

job = ftsup.init()
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
torch.manual_seed(0)
parallel = nn.Sequential(nn.Linear(5, 12), nn.GELU(), nn.Linear(12, 5))
parallelize_module(parallel, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
fully_shard(parallel, mesh=mesh["data"])
hybrid = fully_shard(nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.2), nn.Linear(7, 1)), mesh=mesh)
optimizer = torch.optim.AdamW([{"params": each.parameters()} for each in (parallel, hybrid)], 0.01)
job.track(parallel=parallel, hybrid=hybrid, optimizer=optimizer)
torch.manual_seed(1 + mesh.get_local_rank("data"))

for step in job.steps(12):
    loss = (hybrid(parallel(torch.randn(4, 5))) - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    job.log(loss=loss)
    # The test's loss of the host comes next, and must find a checkpoint.
    while step == 10 and "FTSUP_OWNER" in os.environ and not glob("run/checkpoints/step-*"):
        time.sleep(0.01)

tensors = [each.full_tensor().tolist() for part in (parallel, hybrid) for each in part.parameters()]
os.write(1, f"result {job.rank} {hashlib.sha256(repr(tensors).encode()).hexdigest()}\n".encode())
