"""One training loop for both launchers. It notes its own times, and one rank faults once.

Under ftsup it tracks its state. Under torchrun it saves with DCP and resumes from the last save.
"""

import argparse
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ftsup.protocol.train_config import TrainConfig
from ftsup.trainer.gpt2.settings import load_recipe
from ftsup.trainer.gpt2.step import Trainer

SAVE_EVERY = 20
GROUP_TIMEOUT_S = 10


def steps_under_torchrun(trainer, folder, count):
    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(*parts), strict=True))

    parts = trainer.model, trainer.optimizer
    saved = [int(path.parent.name) for path in folder.glob("dcp/*/.metadata")]
    first = max(saved, default=0)
    if saved:
        loaded = state()
        dcp.load(loaded, checkpoint_id=folder / f"dcp/{first}")
        set_state_dict(
            *parts, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in range(first, count):
        yield step
        if (step + 1) % SAVE_EVERY == 0:
            dcp.save(state(), checkpoint_id=folder / f"dcp/{step + 1}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launcher", choices=["ftsup", "torchrun"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("strategy")
    parser.add_argument("fault", choices=["SIGKILL", "SIGSTOP"])
    parser.add_argument("fault_step", type=int)
    options = parser.parse_args()

    if options.launcher == "ftsup":
        import ftsup

        job = ftsup.init()
    else:
        dist.init_process_group("gloo", timeout=timedelta(seconds=GROUP_TIMEOUT_S))
    recipe, corpus = load_recipe(TrainConfig(model="tiny", strategy=options.strategy), "cpu")
    resuming = options.launcher == "ftsup" and job.resuming
    trainer = Trainer(recipe, corpus, torch.device("cpu"), resuming)
    count = options.fault_step + 2
    if options.launcher == "ftsup":
        job.track(model=trainer.model, optimizer=trainer.optimizer)
        steps = job.steps(count, warmup=trainer.warm_up)
    else:
        steps = steps_under_torchrun(trainer, options.folder, count)

    fault_time = options.folder / "fault"

    def fault_after_forward(*_):
        fault_time.write_text(repr(time.time()))
        os.kill(os.getpid(), signal.Signals[options.fault])

    rank = dist.get_rank()
    with (options.folder / f"rank-{rank}.times").open("a", buffering=1) as times:
        for step in steps:
            if (rank, step) == (2, options.fault_step) and not fault_time.exists():
                trainer.model.register_forward_hook(fault_after_forward)
            trainer.train_step(step)
            print(step, time.time(), file=times)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
