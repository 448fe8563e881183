"""Keeps a coordinator that was given up for dead from writing in a run that another now holds.

`supervisor.json` names the holder by a token. It is touched every second, and no other supervisor
takes the run over while that goes on. The token is read back before every change to the
checkpoints, and within a second of every line of the log.
"""

import os
import secrets
import time
from contextlib import suppress

import msgspec

from ftsup.protocol.errors import FtsupError
from ftsup.protocol.rundir import TOUCH_EVERY_S, UNTOUCHED_FOR_S, Holder, RunDir, replace_file

DEPOSED = "another supervisor has taken the run over, so this one writes nothing more"


class Fence:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self.token = secrets.token_hex(16)
        self.is_deposed = False
        self._record = b""
        self._renewed_at = time.monotonic()

    def guard(self, holder: Holder) -> None:
        """What `supervisor.json` is about to say."""
        self._record = msgspec.json.encode(holder)

    def check(self) -> None:
        """From any thread. Raises OSError if the storage does not tell."""
        try:
            self.is_deposed |= self._run.holder_file.read_bytes() != self._record
        except FileNotFoundError:
            # Another could have come and gone only during a lapse. Else someone has deleted it.
            self.is_deposed |= time.monotonic() - self._renewed_at > UNTOUCHED_FOR_S
            if not self.is_deposed:
                replace_file(self._run.holder_file, self._record)
        if self.is_deposed:
            raise FtsupError(DEPOSED)

    def holds(self) -> bool:
        """Renews the hold when that is due."""
        if not self.is_deposed and time.monotonic() - self._renewed_at >= TOUCH_EVERY_S:
            with suppress(OSError, FtsupError):
                self.check()
                os.utime(self._run.holder_file)
                self._renewed_at = time.monotonic()
        return not self.is_deposed
