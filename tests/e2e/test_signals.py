"""Terminals and schedulers."""

import os
import pty
import signal
import subprocess

import pytest

from tests.e2e.scripts import tracked
from tests.harness import signal_all, wait_until


@pytest.mark.parametrize(
    ("number", "snapshots"),
    [(signal.SIGTERM, "off"), (signal.SIGUSR1, "auto"), (signal.SIGINT, "auto")],
)
def test_a_signal_to_every_process_saves_and_exits_75(run, number, snapshots):
    process = run.popen(*run.small(2, 10**6, snapshots=snapshots))
    run.wait_for("step", step=5)
    signal_all(run.processes(), number)
    run.wait_for("notice", text=f"stopping: {number.name}")
    # As Slurm does.
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 75
    report = run.report()
    assert (report["state"], report["incidents"]) == ("stopped", [])
    assert run.checkpoints() == [report["step"]] == [len(run.events("step"))]
    assert not run.processes()


def test_a_signal_while_starting_stops_too(run):
    process = run.popen(*run.small(2, 10**6))
    run.wait_for("supervisor_started")
    process.terminate()
    assert process.wait() == 75
    assert not run.processes()


def test_a_long_phase_cannot_outlast_the_grace_and_a_second_ctrl_c_quits(run):
    inside = """
        if step >= 10:
            with job.phase("eval"):
                time.sleep(600)
    """
    options = run.config(snapshot_every=1, grace="1s")
    process = run.popen(*options, run.script(tracked(inside=inside)))
    run.wait_for("phase_started", name="eval")
    process.terminate()
    assert process.wait() == 75
    assert run.checkpoints() == [10]

    process = run.popen("--grace", "1h")
    run.wait_for("phase_started", 2, name="eval")
    process.send_signal(signal.SIGINT)
    run.wait_for("notice", text="stopping: SIGINT")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 75
    assert not run.processes()


def test_a_script_that_keeps_its_own_state_gets_the_signal(run):
    script = run.script("""
        import pathlib, signal, sys, time
        def save(*_):
            pathlib.Path("saved").touch()
            sys.exit(0)
        signal.signal(signal.SIGUSR1, save)
        pathlib.Path("started").touch()
        time.sleep(600)
    """)
    process = run.popen(script)
    wait_until((run.cwd / "started").exists)
    process.send_signal(signal.SIGUSR1)
    assert process.wait() == 75
    assert (run.cwd / "saved").exists()


def test_the_time_limit_stops_a_run(run):
    output = run.run(
        "--time-limit", "1s", run.script("import time; time.sleep(600)"), code=75
    ).output
    assert "--time-limit 1s" in output


@pytest.mark.parametrize("output", ["terminal", "pipe"])
def test_losing_the_terminal_or_the_pipe_stops_nothing(run, output):
    ours, theirs = pty.openpty() if output == "terminal" else os.pipe()
    run.env["TERM"] = "xterm"
    options = run.small(1, 10**6, ckpt_every=5, standby="off")
    process = run.popen(*options, stdout=theirs, stderr=subprocess.STDOUT)
    os.close(theirs)
    seen = b""
    while b"loss" not in seen:
        seen += os.read(ours, 4096)
    assert ("━".encode() in seen) == (output == "terminal")
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    run.wait_for("checkpoint_committed", len(run.events("checkpoint_committed")) + 3)
    run.ftsup("stop", run.dir)
    assert process.wait() == 75
