"""An ordinary DDP script. It knows nothing of ftsup, and resumes from its own checkpoint.

    torchrun  --nproc-per-node 2 examples/ddp.py
    ftsup run --nproc-per-node 2 examples/ddp.py

ddp_tracked.py is the same script with one-step recovery.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--checkpoint", type=Path, default=Path("runs/ddp-example.pt"))
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()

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


parts = {"model": model.module, "optimizer": optimizer, "scheduler": scheduler}
start = 0
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint, map_location=device)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    start = saved["step"]
    if rank == 0:
        print(f"resuming at step {start} from {args.checkpoint}")

for step in range(start, args.steps):
    loss = train_step(step)
    if rank == 0 and (step + 1) % 10 == 0:
        saved = {name: part.state_dict() for name, part in parts.items()} | {"step": step + 1}
        args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        torch.save(saved, args.checkpoint.with_suffix(".tmp"))
        args.checkpoint.with_suffix(".tmp").replace(args.checkpoint)
        print(f"step {step + 1}: loss {loss.item()}")

dist.destroy_process_group()
