"""The real command in a pseudo-terminal."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from tests.stories import crash_and_hang

# With None in its place, any import of torch fails.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from ftsup.cli import main; main()"
LEAVE_SCREEN = b"\x1b[?1049l"


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([terminal], [], [], 60)[0], seen[-2000:]
        seen += os.read(terminal, 1 << 16)


@pytest.mark.parametrize(
    ("ending", "code"), [("q", 0), ("ctrl-c", 0), ("sigterm", 143), ("hang-up", 129)]
)
def test_replay_needs_no_torch_and_leaves_when_it_should(tmp_path, ending, code):
    terminal, theirs = pty.openpty()
    command = [sys.executable, "-c", WITHOUT_TORCH, "replay", crash_and_hang().write(tmp_path)]
    # In a session of its own it has no controlling terminal, so no SIGHUP will come.
    app = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True
    )
    os.close(theirs)
    try:
        with open(terminal, "wb", buffering=0) as keyboard:
            read_until(terminal, b"goodput")
            if ending == "sigterm":
                app.send_signal(signal.SIGTERM)
            elif ending != "hang-up":
                keyboard.write(b"q" if ending == "q" else b"\x03")
            if ending != "hang-up":
                read_until(terminal, LEAVE_SCREEN)
                app.wait(60)
        assert app.wait(60) == code
    finally:
        app.kill()
