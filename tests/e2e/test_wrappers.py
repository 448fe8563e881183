"""Ranks that a shell starts, with a pipe that swallows their exit codes."""

import sys

import pytest

from tests.e2e.scripts import tracked
from tests.harness import faults_in, wait_until


def piped(run, source, ranks, then=""):
    line = f'"$0" -u {run.script(source)} 2>&1 | tee -a rank-$RANK.log{then}'
    return ["--nproc-per-node", ranks, "--no-python", "sh", "-c", line, sys.executable]


def told(report):
    return [(each["kind"], each["rank"], each["step"]) for each in faults_in(report)]


def test_a_crash_and_a_hang_are_recovered_from_with_the_same_bits(new_run):
    plain, run = new_run("plain"), new_run()
    source = tracked(steps=20)
    plain.run("--nproc-per-node", 2, plain.script(source))
    faults = ["--fault", "crash:1@6", "--fault", "hang:0@12"]
    run.run(*faults, *piped(run, source, 2))
    report = run.report()
    assert [each["injected"] for each in faults_in(report)] == ["crash", "hang"]
    assert told(report) == [("crash", 1, 6), ("hang", 0, 12)]
    assert "train.py" in faults_in(report)[1]["detail"]
    assert (report["step"], report["state_digest"]) == (20, plain.report()["state_digest"])


def test_a_lone_rank_that_raises_or_vanishes_has_not_finished_and_one_that_breaks_has(run):
    inside = """
        if step == 3 + 3 * attempt:
            if attempt == 0:
                raise RuntimeError("lost in the pipe")
            if attempt == 1:
                # Like a DataLoader's worker, it keeps the pipe open, and so the shell alive.
                subprocess.Popen(["sleep", "600"])
                os._exit(0)
            break
    """
    done = run.run(*piped(run, tracked(20, inside=inside), 1))
    assert told(run.report()) == [("crash", 0, 3), ("crash", 0, 6)]
    assert "raised RuntimeError: lost in the pipe" in done.output
    assert "inside job.steps()" in done.output and "left job.steps() in step 9" in done.output


def test_without_a_wrapper_a_hard_exit_counts_only_once_the_loop_is_left(run):
    inside = """
        if step == 3 and attempt == 0:
            os._exit(0)
        if step == 6:
            break
    """
    done = run.run(run.script(tracked(20, inside=inside, after="os._exit(0)")))
    (incident,) = faults_in(run.report())
    assert incident["cause"] == "early_exit" and "left job.steps() in step 6" in done.output


@pytest.mark.slow
@pytest.mark.parametrize("snapshots", ["auto", "off"])
def test_injected_faults_and_a_stop(run, snapshots):
    options = run.config(snapshots=snapshots, hang_timeout="3s")
    run.start(*options, *piped(run, tracked(), 2))
    for kind in ("crash", "exception", "hang", "deadlock", "gil"):
        run.wait_for_steps(5)
        incident = run.json("inject", kind, "--rank", 1)["incident"]
        assert (incident["injected"], incident["rank"]) == (kind, 1)
        assert kind == "crash" or "train.py" in incident["detail"]
    run.ftsup("stop", run.dir)
    report = run.report()
    assert report["state"] == "stopped" and len(faults_in(report)) == 5
    assert report["checkpoint_step"] == run.events("step")[-1]["step"] + 1


@pytest.mark.slow
def test_a_script_that_saves_by_itself_outlives_its_shell_at_a_stop(run):
    source = """
        import pathlib, signal, sys, time, ftsup
        def save(*_):
            time.sleep(2)
            pathlib.Path("saved").touch()
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        for step in ftsup.init().steps(10**9):
            time.sleep(0.01)
    """
    run.start(*piped(run, source, 1))
    run.wait_for_steps(2)
    run.ftsup("stop", run.dir)
    wait_until(lambda: not run.processes())
    assert (run.cwd / "saved").exists() and not run.report()["incidents"]
