"""Runs a script as `python` would, with an agent beside it."""

import builtins
import io
import os
import runpy
import signal
import sys
import threading
import time
import types
from importlib.machinery import SourceFileLoader

from ftsup.protocol.launch import LAUNCH_VARIABLE, Launch, RankRole, encode_launch
from ftsup.protocol.messages import PHASE_EXIT
from ftsup.trainer.processes.import_watch import ImportWatch
from ftsup.trainer.runtime.agent import Agent
from ftsup.trainer.runtime.failure import format_error

# Lets the last messages leave before the process does.
_LAST_WORDS_S = 0.05


def run_rank(launch: Launch) -> None:
    role = launch.role
    assert isinstance(role, RankRole)
    if role.no_python:
        _execute(launch, role)
    agent = Agent(role)
    if role.parked:
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(agent.promotion.wait().restart_count)
    if "torch" not in sys.modules:
        threading.Thread(target=ImportWatch().report, args=[agent], daemon=True).start()
    try:
        _run_as_main(role)
    except BaseException as error:
        if not agent.link.in_rank:
            raise
        code = error.code if isinstance(error, SystemExit) else 1
        if code not in (None, 0):
            # The log comes first, since the supervisor kills the rank as soon as it hears.
            if not isinstance(error, SystemExit):
                print(format_error(error), end="", file=sys.stderr, flush=True)
            elif not isinstance(code, int):
                print(code, file=sys.stderr, flush=True)
            agent.report_failure(error)
            time.sleep(_LAST_WORDS_S)
            sys.exit(code if isinstance(code, int) else 1)
    if agent.link.in_rank:
        agent.enter_phase(PHASE_EXIT)
        time.sleep(_LAST_WORDS_S)


def _execute(launch: Launch, role: RankRole) -> None:
    # A Python program further down may still call ftsup.init().
    os.environ[LAUNCH_VARIABLE] = encode_launch(launch)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(role.script, [role.script, *role.args])
    except OSError as error:
        sys.exit(f"cannot run {role.script}: {error.strerror}")


def _run_as_main(role: RankRole) -> None:
    # The module stays in place after the script ends, for pickle and for atexit handlers.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = [role.script, *role.args]
    sys.orig_argv = [sys.executable, "-u", *(["-m"] if role.module else []), *sys.argv]
    path = os.path.abspath(role.script)
    is_file = not role.module and os.path.isfile(path)
    folder = os.getcwd() if role.module else os.path.dirname(os.path.realpath(path))
    if role.user_path and not sys.flags.safe_path:
        sys.path.insert(0, folder if is_file or role.module else path)
    if not is_file:
        name = role.script if role.module else "__main__"
        runpy._run_module_as_main(name, alter_argv=role.module)  # type: ignore[attr-defined]
        return
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))
