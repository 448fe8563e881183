"""The same recoveries on a real GPU, with NCCL, pinned memory and the side stream."""

import pytest

from tests.harness import SMALL

pytestmark = pytest.mark.cuda
ON_GPU = {"CUDA_VISIBLE_DEVICES": "0"}


def options(run, strategy, **settings):
    train = SMALL | {"steps": 80, "strategy": strategy, "deterministic": True, "compile": False}
    return [*run.config(train=train, **settings), "--gpus", 1, "--device", "cuda"]


@pytest.mark.parametrize(("strategy", "standby"), [("ddp", "warm"), ("fsdp2", "hot")])
def test_faults_leave_no_trace(new_run, strategy, standby):
    plain, disturbed = new_run("plain", ON_GPU), new_run("disturbed", ON_GPU)
    plain.run(*options(plain, strategy, snapshots="off", standby="off"))
    faults = ["crash:0@20", "hang:0@40", "nan:0@60"]
    disturbed.run(*options(disturbed, strategy, standby=standby, snapshot_every=1, faults=faults))
    report, expected = disturbed.report(), plain.report()
    assert [(each["kind"], each["restored_from"]) for each in report["incidents"]] == [
        ("crash", "memory"),
        ("hang", "memory"),
        ("nan", "memory"),
    ]
    assert report["losses"] == expected["losses"]
    assert report["state_digest"] == expected["state_digest"]


def test_cuda_errors_are_told_apart(new_run):
    run = new_run(env=ON_GPU)
    script = run.script("""
        import os, torch, ftsup
        job = ftsup.init()
        model = torch.nn.Linear(4, 4).to(job.device)
        job.track(model=model)
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        for step in job.steps(30):
            torch.distributed.all_reduce(torch.ones(1, device=job.device))
            if (attempt, step) == (0, 10):
                torch.empty(1 << 45, device=job.device)
            if (attempt, step) == (1, 20):
                model.weight[torch.tensor([99], device=job.device)]
            job.log(loss=model.weight.sum())
    """)
    run.run("--gpus", 1, script)
    causes = [each["cause"] for each in run.report()["incidents"]]
    assert causes == ["out_of_memory", "cuda_error"]


def test_two_ranks_split_their_state_on_one_gpu(new_run):
    """NCCL refuses to share a GPU, so these two meet over gloo."""
    plain, disturbed = new_run("plain", ON_GPU), new_run("disturbed", ON_GPU)
    script = plain.script("""
        import torch, ftsup
        from torch import nn
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        layers = nn.Linear(256, 2048), nn.BatchNorm1d(2048), nn.Dropout(), nn.Linear(2048, 1)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda())
        optimizer = torch.optim.AdamW(model.parameters())
        job = ftsup.init()
        torch.manual_seed(job.rank)
        job.track(model=model, optimizer=optimizer)

        def train_step():
            loss = model(torch.randn(64, 256, device=job.device)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        for step in job.steps(60, warmup=lambda: (train_step(), train_step())):
            job.log(loss=train_step())
    """)
    plain.run(*plain.config(snapshots="off"), "--nproc-per-node", 2, script)
    settings = disturbed.config(snapshot_every=1, faults=["crash:1@20", "hang:0@40"])
    disturbed.run(*settings, "--nproc-per-node", 2, script)
    report, expected = disturbed.report(), plain.report()
    found = [(each["rank"], each["restored_from"]) for each in report["incidents"]]
    assert found == [(1, "memory"), (0, "memory")]
    assert report["losses"] == expected["losses"]
    assert report["state_digest"] == expected["state_digest"]
