"""What a released ftsup stored opens, whole, in every later one.

`fixtures/format-1` is a real run of the built-in trainer on 2 ranks, with one crash. Never
record it again: add a folder for each new format instead.
"""

import shutil
from pathlib import Path

import pytest

from ftsup.protocol.config import load_config
from ftsup.protocol.eventlog import read_log
from ftsup.protocol.rundir import RunDir
from ftsup.supervisor.store import catalog
from ftsup.trainer.state.dcp_reader import read_checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
FORMATS = sorted(FIXTURES.glob("format-*"))


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_stored_run_opens_and_resumes(folder, run):
    shutil.copytree(folder, run.dir)
    shutil.copy(FIXTURES / "text.txt", run.cwd)
    stored = RunDir(run.dir)
    state, omissions = read_log(stored.events)
    assert omissions.notices() == []
    assert (state.step, [each.opened.kind for each in state.incidents]) == (6, ["crash"])
    assert load_config(stored.config).train.steps == 6
    (checkpoint,) = catalog.scan(stored)
    digest = catalog.verify(checkpoint).state_digest
    assert read_checkpoint(checkpoint.path).digest() == digest == state.ended.state_digest

    assert "resuming at step 6" in run.run("--steps", 8).output
    assert [step for step, _ in run.report()["losses"]] == list(range(8))
