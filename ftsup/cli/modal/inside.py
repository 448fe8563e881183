"""`ftsup run` as a container's function starts it. What it prints goes to Modal's logs."""

import sys
from pathlib import Path

import msgspec

from ftsup.cli.foreground import report_finished, supervise
from ftsup.cli.prepare import AlreadyFinished, Wishes, prepare
from ftsup.protocol.errors import FtsupError
from ftsup.protocol.rundir import RunDir
from ftsup.supervisor.modal.job import PATH_SETTINGS, in_container
from ftsup.supervisor.modal.mirror import write_mark
from ftsup.supervisor.modal.supervised import Briefing, refusal_file


def main() -> None:
    briefing = msgspec.json.decode(sys.stdin.buffer.read(), type=Briefing)
    run, train = RunDir(Path(briefing.run_dir)), briefing.settings.get("train", {})
    for name in PATH_SETTINGS:
        if train.get(name, "").startswith("/"):
            train[name] = str(in_container(train[name]))
    try:
        startup = prepare(Wishes(briefing.settings, None, run.path, briefing.notices))
    except FtsupError as error:
        refusal_file(run).write_text(
            str(error).replace("another --run-dir", "another --name"), errors="replace"
        )
        sys.exit(error.exit_code)
    if isinstance(startup, AlreadyFinished):
        sys.exit(report_finished(startup, as_json=False))
    # So that what it prints names the commands for Modal.
    write_mark(run)
    startup.succession = briefing.succession
    sys.exit(supervise(startup, as_json=False))
