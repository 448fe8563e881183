"""Wrong input gets one clear sentence and exit 2, and leaves nothing behind."""

import pytest

from tests.harness import Run


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--no-such-option"], "--no-such-option"),
        (["--strategy", "zero3"], "choose one of ddp, fsdp2"),
        (["--gpus", 0], "--gpus"),
        (["--device", "cuda", "--gpus", 64], "--device cpu"),
        (["--data", "missing.txt"], "missing.txt"),
        (["--config", "missing.toml"], "cannot read the config file"),
        (["--hang-timeout", 30], "as in 30s"),
        (["--ckpt-every", 0], "at least 1 step"),
        (["--nproc-per-node", 2, "--fault", "crash:2@5"], "there is no rank 2"),
        (["--fault", "meteor:0@5"], "unknown fault kind"),
        (["--fault", "crash"], "KIND:RANK@STEP"),
        (["--run-dir", "x" * 300], "--run-dir is too long"),
        (["--run-dir", "x/" * 2000], "--run-dir is too long"),
        (["--master-port", 70000, "--no-python", "true"], "at most 65535"),
        (["missing.py"], "there is no script missing.py"),
        (["--steps", 5, __file__], "for the built-in trainer"),
    ],
)
def test_a_wrong_start(run, options, said):
    output = run.ftsup("start", *options, code=2).stderr
    assert said in output and "Traceback" not in output
    assert list(run.cwd.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    [["status"], ["logs", "nope"], ["stop"], ["ckpt", "list", "nope"], ["status", "x" * 300]],
)
def test_a_command_with_no_run(run, command):
    assert "ftsup start" in run.ftsup(*command, code=2).stderr


def test_someone_elses_config_file_is_not_overwritten(run):
    run.dir.mkdir()
    (run.dir / "config.toml").write_text("mine = true")
    assert "would be overwritten" in run.start(code=2).stderr
    assert (run.dir / "config.toml").read_text() == "mine = true"


@pytest.mark.parametrize(
    ("module", "said"), [("torch", "this torch is broken"), ("zmq", "this zmq is broken")]
)
def test_start_shows_why_the_daemon_could_not_start(tmp_path, module, said):
    (tmp_path / f"{module}.py").write_text(f"raise ImportError({said!r})")
    run = Run(tmp_path / "elsewhere", env={"PYTHONPATH": str(tmp_path)})
    assert said in run.start(*run.small(1, 5), code=1).output
    assert not run.processes()
