"""What ftsup says of a recovery is what it has seen."""

import os
import signal

import pytest

from tests.e2e.scripts import tracked
from tests.harness import PATIENCE_S, faults_in, wait_until


def test_redone_steps_are_compared_after_a_crash_and_after_a_resume(run):
    script = run.script(
        tracked(
            steps=20,
            before="untracked = 0",
            inside="""
                untracked += step >= 8
                loss = loss + untracked
                if step == 15 and not os.path.exists("held"):
                    open("held", "w").close()
                    time.sleep(600)
            """,
        )
    )
    options = [*run.config(snapshots="off", ckpt_every=4), "--fault", "crash:0@7", script]
    process = run.popen(*options)
    run.wait_for("checkpoint_committed", step=12)
    run.wait_for("step", step=14)
    wait_until((run.cwd / "held").exists)
    assert "not exact" not in run.notices()
    process.kill()
    process.wait(PATIENCE_S)
    wait_until(lambda: not run.processes())
    said = run.run(*options).output
    report = run.report()
    assert [(each["kind"], each["exact"]) for each in faults_in(report)] == [
        ("crash", True),
        ("lost_host", False),
    ]
    assert [each["step"] for each in report["mismatches"]] == [12]
    assert said.count("warning: the recovery is not exact: step 12") == 1


def test_a_program_that_shows_no_start_has_no_recovery_time(run):
    run.start("--no-python", "sleep", 600)
    run.wait_for("training_started")
    said = run.ftsup("inject", "crash", run.dir).output
    (incident,) = run.status()["incidents"]
    assert (incident["injected"], incident["recovered"]) == ("crash", True)
    assert incident["recover_s"] is None and "unknown" in said


@pytest.mark.slow
def test_a_script_that_is_slow_to_start_is_timed_at_its_first_collective(run):
    script = run.script("""
        import os, time
        import torch.distributed as dist
        time.sleep(20 * int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
        dist.init_process_group("gloo")
        while True:
            dist.barrier()
            time.sleep(0.05)
    """)
    run.start("--nproc-per-node", 2, script)
    run.wait_for("standby_changed", state="ready")
    os.kill(run.rank_pids()[1], signal.SIGKILL)
    run.wait_for("training_started", generation=1)
    assert run.status()["incidents"][0]["recover_s"] > 20
