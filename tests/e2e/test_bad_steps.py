"""NaNs and loss spikes: rolled back, never committed, and skipped only by choice."""

import pytest
import torch

from ftsup.trainer.state.dcp_reader import read_tensors
from tests.e2e.scripts import tracked

BAD_BATCH = "if step == 25 and job.rank == 1: loss = loss * {}"


def assert_all_finite(run):
    folders = list(run.dir.glob("checkpoints/*step-*"))
    assert folders
    for folder in folders:
        assert all(torch.isfinite(each).all() for each in read_tensors(folder, "model.").values())


@pytest.mark.slow
def test_a_nan_that_keeps_coming_fails_and_can_then_be_skipped(run):
    script = run.script(tracked(steps=40, inside=BAD_BATCH.format("torch.nan"), pause_s=0.03))
    options = run.config(snapshot_every=1, ckpt_every=10, nproc_per_node=2)
    assert "--on-nan skip" in run.run(*options, script, code=1).output
    incidents = run.report()["incidents"]
    assert [(each["kind"], each["rank"], each["step"]) for each in incidents] == [
        ("nan", 1, 25)
    ] * 3
    assert [each["restored_from"] for each in incidents] == ["memory", "disk", None]
    assert_all_finite(run)

    run.run("--on-nan", "skip", "--fault", "container:0@33", code=-9)
    # The rollback to an older checkpoint has retired the later one for good.
    assert [e["step"] for e in run.events("checkpoint_removed") if e["reason"] == "retired"] == [25]
    found = len(run.events("incident_opened"))
    for folder in run.dir.glob("checkpoints/step-0000003*"):
        folder.rename(folder.with_name("lost"))
    run.run()
    report = run.report()
    assert [each["kind"] for each in report["incidents"][found:]] == ["lost_host"]
    assert (report["state"], report["skipped_steps"]) == ("finished", [25])
    assert [step for step, loss in report["losses"] if loss is None] == [25]
    assert_all_finite(run)


def test_a_spike_is_a_fault_only_by_choice_and_an_overflow_never(run):
    script = tracked(
        steps=40,
        before="job.track(scaler=(scaler := torch.amp.GradScaler('cpu', init_scale=1.0)))",
        inside="""
        if step == 5:
            # What fp16 does now and then: the scaler finds the infinity and skips the update.
            optimizer.zero_grad()
            scaler.scale(loss * torch.inf).backward()
            scaler.step(optimizer)
            scaler.update()
            job.log(loss=torch.inf)
            continue
        """
        + BAD_BATCH.format(1000),
        pause_s=0.03,
    )
    options = run.config(spike_factor=10, on_nan="skip", snapshot_every=1, nproc_per_node=2)
    run.run(*options, run.script(script))
    report = run.report()
    assert [(each["kind"], each["step"]) for each in report["incidents"]] == [("spike", 25)] * 2
    assert report["skipped_steps"] == [25]
    assert dict(report["losses"])[5] is None
    assert max(loss for step, loss in report["losses"] if step > 25) < 1


def test_on_nan_stop_fails_at_once_and_keeps_the_last_good_state(run):
    options = run.small(2, 30, on_nan="stop", snapshot_every=1, faults=["nan:0@12"], standby="off")
    assert "--on-nan is stop" in run.run(*options, code=1).output
    assert run.checkpoints() == [12]
    assert_all_finite(run)
