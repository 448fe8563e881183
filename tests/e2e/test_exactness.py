"""A disturbed run ends with the same bits as an undisturbed one. Dropout is on throughout."""

import os
import signal

import pytest

from tests.harness import Run, faults_in, wait_until

STEPS = 60
fsdp2_is_slow = pytest.mark.parametrize(
    "undisturbed", ["ddp", pytest.param("fsdp2", marks=pytest.mark.slow)], indirect=True
)


def options(run, strategy, **settings):
    return run.small(4, STEPS, train={"strategy": strategy}, **settings)


def faults(*texts):
    return [word for text in texts for word in ("--fault", text)]


@pytest.fixture(scope="module", params=["ddp", "fsdp2"])
def undisturbed(request, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("undisturbed"))
    run.run(*options(run, request.param, standby="off"))
    report = run.report()
    assert [step for step, _ in report["losses"]] == list(range(STEPS))
    assert report["state_digest"] and not faults_in(report)
    return request.param, report


def assert_same_result(report, expected):
    assert report["state"] == "finished"
    assert report["losses"] == expected["losses"]
    assert report["metrics"] == expected["metrics"]
    assert report["state_digest"] == expected["state_digest"]
    assert sum(report["time_s"].values()) == pytest.approx(report["wall_s"], abs=1e-6)
    assert min(report["time_s"].values()) >= 0


def test_crashes_hangs_and_a_nan_leave_no_trace(run, undisturbed):
    strategy, expected = undisturbed
    planned = faults(
        "crash:2@0", "crash:0@9", "hang:3@20", "exception:1@30", "nan:2@40", "crash:3@59"
    )
    run.run(*options(run, strategy, snapshot_every=1), *planned)
    report = run.report()
    seen = [
        (each["kind"], each["rank"], each["step"], each["injected"]) for each in report["incidents"]
    ]
    assert seen == [
        ("crash", 2, 0, "crash"),
        ("crash", 0, 9, "crash"),
        ("hang", 3, 20, "hang"),
        ("crash", 1, 30, "exception"),
        ("nan", 2, 40, "nan"),
        ("crash", 3, 59, "crash"),
    ]
    assert [each["restored_from"] for each in report["incidents"]] == ["start"] + ["memory"] * 5
    assert all(each["steps_redone"] <= 1 for each in report["incidents"])
    assert_same_result(report, expected)
    assert not run.processes()


@fsdp2_is_slow
def test_a_stop_and_a_killed_supervisor_leave_no_trace(run, undisturbed):
    strategy, expected = undisturbed
    # A deadlock that is never judged holds the job at a known step.
    held = options(run, strategy, standby="warm", hang_timeout="off", grace="1s", ckpt_every=7)
    run.start(*held, *faults("deadlock:1@17", "deadlock:2@40"))
    run.wait_for("fault_injected", step=17)
    run.ftsup("stop", run.dir)
    assert run.report()["state"] == "stopped"
    assert run.checkpoints()[-1] == run.report()["step"]

    run.start()
    run.wait_for("fault_injected", step=40)
    wait_until(lambda: run.checkpoints()[-1] > 17, "a further checkpoint")
    os.kill(run.supervisor_pid(), signal.SIGKILL)
    wait_until(lambda: not run.processes(), "every process to die with the supervisor")
    assert run.report()["state"] == "lost"

    run.run()
    report = run.report()
    assert [(each["kind"], each["restored_from"]) for each in report["incidents"]] == [
        ("lost_host", "disk")
    ]
    assert report["time_s"]["downtime"] > 0
    assert_same_result(report, expected)

    generations = len(run.events("generation_started"))
    assert "already finished" in run.run().stdout
    assert len(run.events("generation_started")) == generations


@fsdp2_is_slow
def test_synchronous_saves_give_the_same_result(run, undisturbed):
    strategy, expected = undisturbed
    run.run(
        *options(run, strategy, snapshots="off", ckpt_every=10, standby="off"),
        *faults("crash:1@34"),
    )
    report = run.report()
    (incident,) = report["incidents"]
    assert (incident["restored_from"], incident["steps_redone"]) == ("disk", 4)
    assert run.checkpoints() == [40, 50, 60]
    assert report["time_s"]["lost_work"] > 0 and report["time_s"]["save"] > 0
    assert_same_result(report, expected)
