"""Real hangs die; healthy runs never do."""

import os
import signal
import time

import pytest

from tests.e2e.scripts import tracked
from tests.harness import faults_in, is_alive, signal_all, wait_until

# Several times the least learned limit, and longer than the limit on a stopped rank.
LONG_S = 3.5


def test_slow_but_healthy_work_is_left_alone(run):
    script = tracked(
        before=f"""
        class SlowToSave:
            def state_dict(self):
                if step == 30:
                    with job.phase("save"):
                        time.sleep({LONG_S})
                return {{}}
            def load_state_dict(self, state): pass
        step = -1
        job.track(slow=SlowToSave())
        """,
        inside=f"""
        if step == 0:
            time.sleep({LONG_S})  # compiling
        if step == 20 and job.rank == 0:
            with job.phase("eval"):
                time.sleep({LONG_S})
        """,
    )
    run.start(
        *run.config(snapshot_every=1),
        "--nproc-per-node",
        2,
        "--hang-timeout",
        "auto",
        run.script(script),
    )
    run.wait_for("step", step=150)

    # The whole tree, as a scheduler suspends a job; then the supervisor alone, as Ctrl-Z does.
    for processes in (
        run.processes(),
        [p for p in run.processes() if p.pid == run.supervisor_pid()],
    ):
        signal_all(processes, signal.SIGSTOP)
        time.sleep(LONG_S)
        signal_all(processes, signal.SIGCONT)
        run.wait_for_steps(20)
    run.ftsup("stop", run.dir)
    report = run.report()
    assert faults_in(report) == []
    assert [event["name"] for event in run.events("phase_started")].count("eval") == 1
    assert report["time_s"]["other_phases"] > 0 and report["time_s"]["save"] > 0


def test_limits_that_belong_to_a_step_a_phase_and_the_exit(run):
    script = tracked(
        steps=60,
        before="import atexit; atexit.register(time.sleep, 600)",
        inside=f"""
        if step == 20 and job.rank == 1 and attempt == 0:
            with job.phase("eval", timeout="300ms"):
                time.sleep(600)
        if step == 40 and job.rank == 0:
            time.sleep({LONG_S})  # undeclared, and every time
        """,
    )
    settings = run.config(timeouts={"exit": "1s"}, hang_timeout="2s", nproc_per_node=2)
    run.run(*settings, run.script(script))
    report = run.report()
    # The dead generation's phase did not haunt the next, and the slow step got a longer limit.
    overrun, slow = report["incidents"]
    assert (overrun["kind"], overrun["rank"], overrun["step"]) == ("hang", 1, 20)
    assert "phase eval ran past its 300 ms" in overrun["evidence"]
    assert (slow["kind"], slow["rank"], slow["step"]) == ("hang", 0, 40)
    assert (report["state"], report["step"]) == ("finished", 60)
    assert "had done its work" in run.notices()


@pytest.mark.slow
def test_hang_timeout_off_leaves_a_debugger_alone(run):
    run.start(*run.small(2, 10**6, hang_timeout="off", standby="off"))
    pid = run.rank_pids()[1]
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: run.status()["ranks"][1]["heartbeat_age_s"] > LONG_S, "a long silence")
    os.kill(pid, signal.SIGCONT)
    run.wait_for_steps(5)
    assert is_alive(pid) and faults_in(run.status()) == []
