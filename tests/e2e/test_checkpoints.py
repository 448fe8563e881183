"""A good checkpoint always survives, and plain DCP can read it."""

import json
import os
import resource
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.e2e.scripts import tracked
from tests.harness import Run, faults_in, wait_until


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Checkpoints of steps 20, 30 and 40, from FSDP2 on 3 ranks, so that shards are uneven."""
    run = Run(tmp_path_factory.mktemp("finished"))
    train = {"strategy": "fsdp2", "dropout": 0.0}
    run.run(*run.small(3, 40, train=train, ckpt_every=10, snapshots="off", standby="off"))
    assert run.checkpoints() == [20, 30, 40]
    return run


@pytest.fixture
def copy(finished, run):
    shutil.copytree(finished.dir, run.dir)
    return run


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_plain_dcp_loads_it_at_another_world_size(finished, run):
    script = run.script(f"""
        import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
        from torch.distributed.checkpoint.state_dict import get_state_dict
        from torch.distributed.tensor import DTensor
        from pathlib import Path
        from ftsup.protocol.config import load_config
        from ftsup.trainer.gpt2.settings import load_recipe
        from ftsup.trainer.gpt2.step import Trainer
        from ftsup.trainer.state.dcp_reader import read_tensors

        folder = Path({str(finished.dir)!r}) / "checkpoints/step-00000040"
        dist.init_process_group("gloo")
        recipe, corpus = load_recipe(load_config(folder.parent.parent / "config.toml").train, "cpu")
        trainer = Trainer(recipe, corpus, torch.device("cpu"), False)
        model, optimizer = get_state_dict(trainer.model, trainer.optimizer)
        dcp.load({{"model": model, "optimizer": optimizer}}, checkpoint_id=folder)

        expected = read_tensors(folder, "")
        loaded = {{f"model.{{name}}": value for name, value in model.items()}}
        for name, state in optimizer["state"].items():
            loaded |= {{f"optimizer.state.{{name}}.{{key}}": value for key, value in state.items()}}
        for key, value in loaded.items():
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            assert torch.equal(whole, expected[key]), key
            assert not key.endswith(".step") or whole == 40
        assert optimizer["param_groups"][0]["betas"] == (0.9, 0.95)
        if dist.get_rank() == 0:
            dcp_to_torch_save(folder, "whole.pt")
            assert torch.load("whole.pt")["model"].keys() == model.keys()
            print("compared", len(loaded))
        dist.barrier()
        dist.destroy_process_group()
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = run.env | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([*torchrun, script], cwd=run.cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) > 100


def test_damage_is_listed_and_passed_over_loudly(finished, copy):
    checkpoints = copy.dir / "checkpoints"
    flip_a_bit(checkpoints / "step-00000040/__1_0.distcp")
    os.truncate(checkpoints / "step-00000030/.metadata", 10)
    debris = checkpoints / ".unfinished-step-00000050-gen-0"
    debris.mkdir()
    (debris / "__0_0.distcp").write_bytes(b"half")
    assert [row["step"] for row in copy.json("ckpt", "list")] == [20, 30, 40]
    verified = json.loads(copy.ftsup("ckpt", "verify", copy.dir, "--json", code=1).stdout)
    assert [row["ok"] for row in verified] == [True, False, False]

    # Finished, yet its last checkpoint is damaged, so starting it again mends that.
    output = copy.run().stdout
    assert "step-00000040 is damaged: __1_0.distcp does not match its checksum" in output
    assert "step-00000030 is damaged" in output and "resuming at step 20" in output
    assert copy.report()["state_digest"] == finished.report()["state_digest"]
    assert copy.report()["losses"] == finished.report()["losses"]
    assert len(list(checkpoints.glob("damaged-*"))) == 2 and not debris.exists()
    copy.ftsup("ckpt", "verify", copy.dir)


@pytest.mark.parametrize("harm", ["damaged", "deleted"])
def test_with_no_intact_checkpoint_it_never_starts_over(copy, harm):
    for folder in copy.dir.glob("checkpoints/step-*"):
        if harm == "damaged":
            (folder / "__0_0.distcp").write_bytes(b"")
        else:
            shutil.rmtree(folder)
    before, steps = copy.checkpoints(), len(copy.events("step"))
    assert "none can be used" in copy.start("--steps", 50, code=1).stdout
    assert (copy.checkpoints(), len(copy.events("step"))) == (before, steps)


def test_a_resume_that_cannot_be_right_is_refused_and_harms_nothing(copy):
    def files():
        return {path: path.read_bytes() for path in copy.dir.rglob("*") if path.is_file()}

    before = files()
    (copy.cwd / "other.txt").write_text("some other text\n" * 500)
    for options, complaint in [
        (["--seed", 5], "seed was 1337 and is now 5"),
        (["--data", "other.txt"], "the data has changed"),
        (["--model", "gpt2"], "model was tiny"),
        (["--steps", 10], "already done 40 steps"),
        ([copy.script("pass")], "written by the built-in trainer"),
    ]:
        assert complaint in copy.run(*options, code=2).stderr
    assert files() == before


def test_checkpoints_alone_resume_on_other_ranks_and_say_what_differs(finished, copy):
    (copy.dir / "events.jsonl").unlink()
    for step in (30, 40):
        shutil.rmtree(copy.dir / f"checkpoints/step-{step:08d}")
    output = copy.run("--nproc-per-node", 2, "--strategy", "ddp").stdout
    assert "nproc_per_node was 3 and is now 2" in output and "resuming at step 20" in output
    expected = dict(finished.report()["losses"])
    losses = dict(copy.report()["losses"])
    assert set(losses) >= set(range(20, 40))
    assert all(loss == pytest.approx(expected[step], abs=1e-4) for step, loss in losses.items())


def test_torn_writes_and_a_full_disk_cost_no_checkpoint(run):
    run.start(*run.small(2, 10**6, ckpt_every="1h", max_save_failures=4, standby="off"))
    first = run.json("save")["step"]
    run.ftsup("inject", "torn", run.dir)
    run.wait_for_steps(2)
    assert "killed by SIGKILL" in run.ftsup("save", run.dir, code=1).stderr
    second = run.wait_for("checkpoint_committed", 2)["step"]
    assert run.checkpoints() == [first, second]
    assert not list(run.dir.glob("checkpoints/.unfinished*"))

    # A quota that no shard fits, on the fork server, from which every writer inherits it.
    ranks = set(run.rank_pids())
    for process in psutil.Process(run.supervisor_pid()).children():
        if process.pid not in ranks:
            process.rlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    run.wait_for_steps(2)
    assert "File too large" in run.ftsup("save", run.dir, code=1).stderr
    ended = run.wait_for("run_ended")
    assert ended["state"] == "failed" and "4 checkpoints in a row" in ended["reason"]
    wait_until(lambda: not run.processes(), "the supervisor to end")
    assert [row["step"] for row in run.json("ckpt", "verify")] == [first, second]
    assert faults_in(run.report()) == []


def test_where_memory_is_short_the_ranks_save_and_the_user_is_told(run):
    # With a file size limit, snapshot memory cannot be had.
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))

    options = run.small(2, 30, ckpt_every=10, faults=["crash:1@25", "torn:0@27"])
    assert run.popen(*options, preexec_fn=limit).wait() == 0
    assert "no snapshots" in run.notices()
    assert len(run.events("checkpoint_failed")) == 1
    assert run.checkpoints() == [10, 20, 30]
    assert [each["restored_from"] for each in run.report()["incidents"]] == ["disk"]


@pytest.mark.slow
def test_changed_code_is_reported_during_a_run_and_at_a_resume(run):
    script = run.script(tracked())
    run.start(script)
    run.wait_for("standby_changed", state="ready")
    run.script(tracked(before="print('new code')"))
    run.wait_for("standby_changed", 2, state="ready")
    assert "train.py has changed" in run.notices()
    run.ftsup("stop", run.dir)
    assert "say so with --min-ranks" in run.start("--nproc-per-node", 2, code=2).stderr
    assert "the code has changed since the checkpoint: train.py" in run.start().output
