"""Knows nothing of ftsup. Notes what each of its starts finds, and trains until `done` exists."""

import os

os.environ["OMP_NUM_THREADS"] = "2"
os.environ["TORCH_LOGS"] = "+dynamo"

import atexit
import json
import logging
import multiprocessing
import pickle
import random
import signal
import sys
import time
from pathlib import Path

WAS_FORKED = "torch" in sys.modules

import numpy as np  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


class Point:
    def __init__(self, x):
        self.x = x


def doubled(point):
    return Point(2 * point.x)


def work_with_children():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        (result,) = pool.map_async(doubled, [Point(21)]).get(120)
    batches = torch.utils.data.DataLoader(range(6), batch_size=3, num_workers=1)
    return [type(result) is Point, result.x, [batch.tolist() for batch in batches]]


def main():
    rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
    atexit.register(lambda: Path(f"exited-{attempt}-{rank}").write_text(Point.__module__))
    numbers = [random.random(), np.random.rand(), torch.rand(1).item()]
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    same = {
        "argv": sys.argv,
        "cwd": os.getcwd(),
        "path": sys.path,
        "main": [__name__, __file__, pickle.loads(pickle.dumps(Point(1))).x],
        "threads": torch.get_num_threads(),
        "dynamo_logs": logging.getLogger("torch._dynamo").level,
        "signals": [repr(signal.getsignal(number)) for number in (1, 2, 10, 13, 15, 17)],
        "start_method": multiprocessing.get_start_method(allow_none=True),
        "environment": dict(os.environ),
    }
    seen = {"forked": WAS_FORKED, "numbers": numbers, "same": same}
    if WAS_FORKED and rank == "0":
        seen["children"] = work_with_children()
    Path(f"seen-{attempt}-{rank}.json").write_text(json.dumps(seen))
    done = torch.zeros(1)
    while not done:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        done.fill_(attempt != "0" and os.path.exists("done"))
        dist.all_reduce(done)
        time.sleep(0.02)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
