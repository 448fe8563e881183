"""`ftsup start`: leaves a daemon behind, and waits until it trains or has failed."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from ftsup.cli.common import print_json
from ftsup.cli.follower import Follower
from ftsup.cli.foreground import report_finished
from ftsup.cli.narration import run_argument
from ftsup.cli.prepare import AlreadyFinished, Wishes, prepare
from ftsup.protocol.errors import EXIT_FINISHED, FtsupError
from ftsup.protocol.events import HostJoined
from ftsup.protocol.fold import RunState
from ftsup.protocol.launch import encode_launch
from ftsup.protocol.rundir import RunDir
from ftsup.protocol.summary import summarize
from ftsup.supervisor.shell.children import last_output, python_command
from ftsup.supervisor.startup import Startup

_DAEMON = "ftsup.supervisor.shell.daemon"
_POLL_S = 0.05
_INTERRUPTED = 130


def start_daemon(wishes: Wishes, as_json: bool) -> int:
    startup = prepare(wishes)
    if isinstance(startup, AlreadyFinished):
        return report_finished(startup, as_json)
    run = RunDir(Path(startup.run_dir))
    follower = Follower(run, quiet=as_json, config=startup.config)
    daemon, name = spawn_daemon(startup, python_command(_DAEMON), {}), run_argument(run)
    try:
        while True:
            has_exited = daemon.poll() is not None
            follower.catch_up()
            is_ours = (
                _has_joined(follower.state, daemon.pid)
                if startup.is_member
                else follower.events_seen
            )
            if has_exited or (is_ours and is_training(follower.state)):
                break
            time.sleep(_POLL_S)
    except KeyboardInterrupt:
        follower.say(f"it goes on starting; end it with: ftsup stop {name}")
        return _INTERRUPTED
    state = follower.state
    if has_exited and not (follower.events_seen and state.ended):
        raise FtsupError(
            f"the supervisor ended while starting, with code {daemon.returncode}\n"
            + last_output(run.supervisor_log)
        )
    if as_json:
        print_json(
            msgspec.to_builtins(summarize(state, not has_exited)) | {"run_dir": str(run.path)}
        )
    if state.ended is not None:
        return state.ended.exit_code
    follower.say(f"training, under a supervisor with pid {daemon.pid}", "bold green")
    follower.say(f"watch it with: ftsup tui {name}")
    return EXIT_FINISHED


def spawn_daemon(
    startup: Startup, command: list[str], environment: dict[str, str]
) -> "subprocess.Popen[bytes]":
    """It inherits the run's lock, so no other supervisor can slip in between."""
    locks = [] if startup.is_member else [startup.lock_fd]
    with RunDir(Path(startup.run_dir)).supervisor_log.open("ab") as log:
        daemon = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            pass_fds=locks,
            start_new_session=True,
        )
    for fd in locks:
        os.close(fd)
    assert daemon.stdin is not None
    with suppress(BrokenPipeError), daemon.stdin:
        daemon.stdin.write(encode_launch(startup).encode())
    return daemon


def _has_joined(state: RunState, pid: int) -> bool:
    return any(isinstance(news, HostJoined) and news.pid == pid for news in state.hosts.values())


def is_training(state: RunState) -> bool:
    """A job that reports steps has shown that it works only once it has done one."""
    if state.activity != "training" or state.started is None:
        return False
    return not state.reports_steps or any(t > state.started.t for t in state.step_ends[-1:])
