"""ddp.py with one-step recovery. ftsup saves and restores the state, so the script no longer does.

    ftsup run --nproc-per-node 2 --fault crash:1@150 examples/ddp_tracked.py

It also runs under plain `python` and torchrun, with no protection.
"""

import argparse

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ftsup

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

job = ftsup.init()
device, rank, world_size = job.device, job.rank, job.world_size

torch.manual_seed(0)
teacher = torch.randn(64, 10)
layers = [nn.Linear(64, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 512), nn.GELU()]
model = DistributedDataParallel(nn.Sequential(*layers, nn.Linear(512, 10)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
torch.manual_seed(1 + rank)


def train_step(step):
    inputs = torch.randn(
        1024, 64, generator=torch.Generator().manual_seed(step * world_size + rank)
    )
    labels = (inputs @ teacher).argmax(dim=1)
    loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    return loss


job.track(model=model, optimizer=optimizer, scheduler=scheduler)

for step in job.steps(args.steps):
    loss = train_step(step)
    job.log(loss=loss)
    if rank == 0 and (step + 1) % 10 == 0:
        print(f"step {step + 1}: loss {loss.item()}")
