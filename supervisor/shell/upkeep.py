"""Puts back what has been deleted from the directory of a live run, and notes when it moves."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ftsup.protocol.errors import FtsupError
from ftsup.protocol.rundir import HeldRunDir, replace_file
from ftsup.supervisor.host.lock import lock_again
from ftsup.supervisor.shell.context import Context
from ftsup.supervisor.shell.fence import Fence, is_open_as


class Upkeep:
    def __init__(
        self,
        context: Context,
        run: HeldRunDir,
        fence: Fence,
        lock_fd: int,
        claim: Callable[[], None],
    ) -> None:
        """`claim` writes `supervisor.json`."""
        self._context, self._run, self._fence = context, run, fence
        self._lock_fd, self._claim = lock_fd, claim
        self._config = run.config.read_bytes()
        self._location = run.location
        self._was_missing: set[Path] = set()

    def look(self) -> None:
        """Call every second or so."""
        with suppress(OSError, FtsupError):
            if (location := self._run.location) != self._location:
                self._location = location
                self._context.warn("the run directory has been moved, and the run goes on there")
            repairs, was_missing = self._repairs(), self._was_missing
            self._was_missing = set(repairs)
            # Not at first sight: the whole directory may be on its way out.
            if repairs and self._was_missing == was_missing:
                self._fence.check()
                for repair in repairs.values():
                    repair()
                names = ", ".join(path.name for path in repairs)
                self._context.warn(f"put back what was gone from the run directory: {names}")

    def _repairs(self) -> dict[Path, Callable[[], object]]:
        run, journal = self._run, self._context.journal
        repairs: dict[Path, Callable[[], object]] = {}
        if is_open_as(run.lock_file, self._lock_fd) is None:
            repairs[run.lock_file] = partial(lock_again, run, self._lock_fd)
        if run.holder() is None:
            repairs[run.holder_file] = self._claim
        if not is_open_as(run.events, journal.fd) and not _is_as_long(run.events, journal.fd):
            repairs[run.events] = partial(journal.put_back, run.events)
        if not run.config.exists():
            # The built-in trainer's ranks read it at each restart.
            repairs[run.config] = partial(replace_file, run.config, self._config)
        for folder in (run.checkpoints, run.logs):
            if not folder.exists():
                repairs[folder] = folder.mkdir
        return repairs


def _is_as_long(path: Path, fd: int) -> bool:
    """Some file systems change a file's inode number. A true replacement soon falls behind."""
    return path.exists() and path.stat().st_size == os.fstat(fd).st_size
