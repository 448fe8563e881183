"""Hears of a rank's death by a signal before the system has cleared its process away.

A parent is told only once the memory and the GPU of its child are released, which takes up to
hundreds of milliseconds. Single threads end at once, and Linux 6.9 lets us wait for one. The other
ranks can then be cleared away at the same time. Elsewhere the news just comes later.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ftsup.supervisor.shell.loop import Loop
from ftsup.supervisor.shell.probe import EXIT_CODE_FIELD, stat_fields

_PIDFD_THREAD = os.O_EXCL
# The thread that ends last does the clearing, so one is not enough.
_THREADS_WATCHED = 2
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


class DeathWatch:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._fds: dict[int, set[int]] = {}

    def add(self, pid: int, on_death: Callable[[int], object]) -> None:
        """`pid` is a child that has not been reaped. `on_death` gets the negated signal."""
        if pid in self._fds or not hasattr(os, "pidfd_open"):
            return
        fds = self._fds[pid] = set()
        with suppress(OSError):
            threads = [tid for tid in map(int, os.listdir(f"/proc/{pid}/task")) if tid != pid]
            for tid in threads[:_THREADS_WATCHED]:
                fds.add(fd := os.pidfd_open(tid, _PIDFD_THREAD))
                self._loop.watch(fd, partial(self._thread_ended, pid, fd, on_death))

    def remove(self, pid: int) -> None:
        for fd in self._fds.pop(pid, ()):
            self._close(fd)

    def _thread_ended(self, pid: int, fd: int, on_death: Callable[[int], object]) -> None:
        self._fds[pid].discard(fd)
        self._close(fd)
        if (number := _fatal_signal(pid)) is not None:
            self.remove(pid)
            on_death(-number)

    def _close(self, fd: int) -> None:
        self._loop.unwatch(fd)
        os.close(fd)


def _fatal_signal(pid: int) -> int | None:
    """None where only a thread has ended, or the process is exiting by its own choice."""
    try:
        fields = stat_fields(pid)
        status = int(fields[EXIT_CODE_FIELD])
    except (OSError, ValueError, IndexError):
        return None
    # While a process is stopped, that field holds the signal that stopped it.
    stopped = status in _STOPPING or fields[0] in (b"T", b"t")
    return os.WTERMSIG(status) if os.WIFSIGNALED(status) and not stopped else None
