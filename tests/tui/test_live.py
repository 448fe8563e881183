import shutil

from ftsup.protocol.rundir import RunDir
from ftsup.tui.live import Live
from tests.stories import Story
from tests.tui.driver import in_loop, watch


@in_loop
async def test_it_follows_a_log_through_a_resume_and_a_replacement(tmp_path):
    story, run = Story().steps(5), RunDir(tmp_path / "run")
    story.write(run.path)
    async with watch(Live(run)) as viewer:
        await viewer.sees("✖ LOST", "NOT RUNNING", "step 5/40", "the same command resumes")
        await viewer.press("i")
        assert "Inject" not in viewer.text
        known, since = len(story.encode()), story.t
        story.boot(after=9).incident("lost_host", None, 0, since=since).recover(2, "disk")
        with run.events.open("ab") as log:
            log.write(story.steps(37).finish().encode()[known:])
        await viewer.sees("FINISHED", "lost host at step 5", "from disk")
        shutil.rmtree(run.path)
        await viewer.sees("cannot read", "step 40/40")
        Story(name="other").steps(2).write(run.path)
        await viewer.sees("other", "step 2/40", "No faults")
