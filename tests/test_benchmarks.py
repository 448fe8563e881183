"""The benchmarks' arithmetic, and that they still run."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import hosts
from benchmarks.bench import spreads
from benchmarks.freezer import Freezer
from benchmarks.trace import PHASES, Mark, Trace
from benchmarks.workloads.marks import Job
from tests.harness import wait_until


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    subprocess.run(command, check=True, cwd=Path(__file__).parent.parent)


def crashed_in_step_3():
    """Rank 1 of 2 dies at 3.5 s. New ranks redo step 2, and the slower is done with 3 at 9.25 s."""

    def marks(old, new, late_s):
        before = [Mark("training", 0, 0, old), *(Mark("done", n, n + 1, old) for n in range(3))]
        after = [Mark("built", -1, 6 + late_s, new), Mark("training", 2, 7, new)]
        return before + after + [Mark("done", n, n + 6 + late_s, new) for n in (2, 3)]

    ranks = [marks(10, 20, 0.25), [*marks(11, 21, 0), Mark("crash", 3, 3.5, 11)]]
    return Trace(Job("torchrun", "ddp", 4, ranks=2), -2, 10, ranks, {10: 4, 11: 3.5}, [], [])


def test_a_recovery_is_split_into_phases_that_add_up():
    trace = crashed_in_step_3()
    phases = {"detect_s": 0.5, "restart_s": 2.25, "restore_s": 0.75, "redo_s": 2.25}
    assert trace.recovery("crash", 3) == phases | {"recover_s": 5.75, "step_s": 1, "redone": 1}
    assert (trace.wall_s, trace.training_s, trace.steps_redone) == (12, 9.25, 1)


@pytest.mark.parametrize(("warmed_at", "parked"), [(3, True), (4, False)])
def test_a_standby_was_parked_only_if_all_its_ranks_warmed_up_before_the_fault(warmed_at, parked):
    trace = crashed_in_step_3()
    trace.marks[0].append(Mark("warmed", -1, 2, 20))
    trace.marks[1] += [Mark("warmed", -1, 0, 11), Mark("warmed", -1, warmed_at, 21)]
    assert trace.was_parked("crash", 3) == parked


def test_calm_steps_leave_out_the_start_and_what_follows_each_crash():
    ends = [0, 3, 8, 10, 11, 12, 17, 19, 21]
    marks = [Mark("done", step, t, 10) for step, t in enumerate(ends)]
    trace = Trace(Job("ftsup", "ddp", len(ends), ranks=1), 0, 21, [marks], {}, [4, 13], [])
    assert trace.calm_step_s(settle_s=6) == pytest.approx((1 + 1 + 2) / 3)


def shrunk_in_step_1_and_grown():
    """Rank 1 of 2 freezes at 1.5 s, and never dies. Rank 0 runs steps 1 and 2 alone."""

    def life(pid, began, *steps):
        done = (Mark("done", step, began + n, pid) for n, step in enumerate(steps, start=1))
        return [Mark("built", -1, began - 1, pid), Mark("training", steps[0], began, pid), *done]

    survivor = [*life(10, 0, 0), *life(20, 5, 1, 2), *life(30, 7.25, 3, 4)]
    victim = [*life(11, 0, 0), Mark("host_frozen", 1, 1.5, 11), *life(31, 7.5, 3)]
    return Trace(Job("ftsup", "ddp", 9, ranks=2), 0, 10, [survivor, victim], {10: 3.5}, [], [])


def test_a_job_that_shrinks_has_recovered_once_the_ranks_that_are_left_have():
    phases = {"detect_s": 2, "restart_s": 0.5, "restore_s": 1, "redo_s": 1}
    recovery = shrunk_in_step_1_and_grown().recovery("host_frozen", 1, ranks_left=1)
    assert recovery == phases | {"recover_s": 4.5, "step_s": 1, "redone": 0}


def test_a_growth_lasts_until_the_slowest_new_rank_has_finished_a_step():
    trace = shrunk_in_step_1_and_grown()
    assert trace.growth() == {"pause_s": 1.5, "redone_to_grow": 0}
    assert trace.has_passed(4, ranks=1) and not trace.has_passed(4, ranks=2)
    assert trace.last_step == 3


def test_a_fault_that_never_fired_spoils_a_run():
    with pytest.raises(RuntimeError, match="restarted 1 times, not 2"):
        crashed_in_step_3().require_restarts(2)


def test_a_frozen_tree_stands_still_and_so_does_its_clock():
    with subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE) as shell:
        root, freezer = psutil.Process(shell.pid), Freezer()
        tree = [root, *wait_until(root.children)]
        freezer.freeze(shell.pid)
        frozen_at = freezer.awake(time.time())
        try:
            wait_until(lambda: {each.status() for each in tree} == {psutil.STATUS_STOPPED})
            assert freezer.awake(time.time() + 60) == pytest.approx(frozen_at, abs=1e-5)
        finally:
            freezer.thaw()
        assert freezer.awake(time.time() + 60) >= frozen_at + 59.99
    assert shell.returncode == 0


def test_the_targets_of_several_experiments_are_shown_in_order(tmp_path):
    case = hosts.Case(3, False, "host_killed")
    rest = dict.fromkeys([*PHASES, "redone", "pause_s", "redone_to_grow"], 0)
    took = {"ftsup": 1, "torchrun": 4}
    losses = {(case, name): [rest | {"recover_s": s}] for name, s in took.items()}
    storm = dict.fromkeys(["training_s", "crashes", "redone", "ratio", "crash_s"], 1)
    results = {"hosts": hosts.summary(losses, {}), "storm": {"ddp": spreads([storm])}}
    for name, result in results.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"result": result}))
    benchmark(*results, "--show", f"--out={tmp_path}")
    assert (tmp_path / "targets.md").read_text().splitlines()[-2:] == [
        "| T7 | a crash every 15 s, DDP | ≥ 0.90 | 1.000 | met |",
        "| Hosts | a killed host, 3 s timeout | ≥ 5× | 4.0× | **missed** |",
    ]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_quick_mode_measures_and_plots(tmp_path):
    benchmark("recovery", "--quick", "--strategy=ddp", f"--out={tmp_path}")
    rows = json.loads((tmp_path / "recovery.json").read_text())["result"]["rows"]
    assert {row["redone"]["median"] for row in rows if row["launcher"] == "torchrun"} == {10}
    assert (tmp_path / "recovery.png").read_bytes().startswith(b"\x89PNG")
    assert "| T1 |" in (tmp_path / "targets.md").read_text()
