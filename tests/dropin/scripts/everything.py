"""Two models, two optimizers and all that is usually around them. Prints what it ends with."""

import copy
import hashlib
import importlib.util
import os
import random
import time
from glob import glob

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import swa_utils

import ftsup


class Maker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(24, 8), nn.Linear(8, 24, bias=False)
        self.head.weight = self.embed.weight
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.norm = nn.BatchNorm1d(8)

    def forward(self, tokens):
        return self.head(nn.functional.dropout(self.norm(self.frozen(self.embed(tokens))), 0.2))


class History:
    def __init__(self):
        self.losses = []

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


dist.init_process_group("gloo")
job = ftsup.init()
seed(0)
maker = Maker()
ema = swa_utils.AveragedModel(copy.deepcopy(maker), multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
wrapped = DistributedDataParallel(maker, broadcast_buffers=False)
judge = torch.compile(
    DistributedDataParallel(nn.Sequential(nn.Linear(24, 4), nn.Linear(4, 1))), backend="eager"
)
maker_optimizer = torch.optim.AdamW(maker.parameters(), lr=0.01)
judge_optimizer = ZeroRedundancyOptimizer(judge.parameters(), torch.optim.Adam, lr=0.01)
schedulers = [
    torch.optim.lr_scheduler.StepLR(each, 3, 0.8) for each in (maker_optimizer, judge_optimizer)
]
# So large that the first steps overflow, which is no fault.
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=4)
history = History()
seed(1 + job.rank)
job.track(maker=maker, judge=judge, ema=ema, scaler=scaler, history=history)
job.track(maker_optimizer=maker_optimizer, judge_optimizer=judge_optimizer)
job.track(maker_schedule=schedulers[0], judge_schedule=schedulers[1])

if importlib.util.find_spec("torchdata"):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(24), batch_size=6, shuffle=True)
    job.track(loader=loader)
    batches = (batch for _ in range(100) for batch in loader)
else:
    batches = iter(lambda: torch.randint(24, (6,)), None)


def train_step(tokens):
    with torch.autocast("cpu", torch.float16):
        made = wrapped(tokens)
    loss = nn.functional.cross_entropy(made.float(), (tokens + 1) % 24)
    scaler.scale(loss).backward()
    scaler.step(maker_optimizer)
    scaler.update()
    (judge(made.detach().float()) - random.random() - np.random.rand()).square().mean().backward()
    judge_optimizer.step()
    for scheduler in schedulers:
        scheduler.optimizer.zero_grad()
        scheduler.step()
    ema.update_parameters(maker)
    history.losses.append(loss.item())
    return loss


for step in job.steps(1000, warmup=lambda: train_step(torch.arange(6))):
    job.log(loss=train_step(next(batches)), scale=scaler.get_scale())
    if step == 10 and job.rank == 0:
        with job.phase("eval", timeout="1m"):
            job.log(first=history.losses[0])
    # The test's loss of the host comes next, and must find a checkpoint.
    while step == 16 and "FTSUP_OWNER" in os.environ and not glob("run/checkpoints/step-*"):
        time.sleep(0.01)
    if step == 23:
        job.stop()

tensors = [each.tolist() for part in (maker, judge, ema) for each in part.state_dict().values()]
digest = hashlib.sha256(repr((tensors, history.losses)).encode()).hexdigest()
os.write(1, f"result {job.rank} {len(history.losses)} {scaler.get_scale()} {digest}\n".encode())
dist.destroy_process_group()
