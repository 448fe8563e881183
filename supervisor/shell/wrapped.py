"""Hears of the end of a Python process that a wrapper has started, and so is not our child.

The wrapper's own exit says little: with a pipe it is that of the last command, and it can come
much later, as when DataLoader workers keep the pipe open.
"""

import fcntl
import os
import select
import struct
from collections.abc import Callable
from contextlib import suppress

import psutil

from ftsup.supervisor.shell.loop import Loop
from ftsup.supervisor.shell.probe import EXIT_CODE_FIELD, stat_fields

_POLL_S = 0.1
# From linux/pidfd.h. Of `struct pidfd_info`, only the mask and the exit status are read.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")

OnEnd = Callable[[int | None], object]
"""Gets the exit code, or the negated signal, or None where the system does not tell."""


class ScriptWatch:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._watched: dict[int, tuple[int | None, OnEnd]] = {}

    def add(self, pid: int, on_end: OnEnd) -> None:
        if pid in self._watched:
            return
        try:
            fd = os.pidfd_open(pid)
        except (AttributeError, OSError):
            self._watched[pid] = None, on_end
            self._poll(pid)
        else:
            self._watched[pid] = fd, on_end
            self._loop.watch(fd, lambda: self.look(pid))

    def look(self, pid: int | None) -> None:
        """Call at the wrapper's exit too, so that the news of the script's end comes first."""
        if pid is None or pid not in self._watched:
            return
        fd, on_end = self._watched[pid]
        if _is_running(pid, fd):
            return
        del self._watched[pid]
        code = _exit_code(pid, fd)
        if fd is not None:
            self._loop.unwatch(fd)
            os.close(fd)
        on_end(code)

    def _poll(self, pid: int) -> None:
        self.look(pid)
        if pid in self._watched:
            self._loop.later(_POLL_S, lambda: self._poll(pid))


def _is_running(pid: int, fd: int | None) -> bool:
    if fd is not None:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        return not poller.poll(0)
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _exit_code(pid: int, fd: int | None) -> int | None:
    """/proc has it until the wrapper collects it. From Linux 6.15 on, the pidfd has it after."""
    with suppress(OSError, ValueError, IndexError):
        fields = stat_fields(pid)
        # Where it may not be read, it reads as 0.
        if fields[0] == b"Z" and (status := int(fields[EXIT_CODE_FIELD])):
            return os.waitstatus_to_exitcode(status)
    if fd is None:
        return None
    with suppress(OSError, ValueError):
        answer = fcntl.ioctl(fd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        mask, status = _PIDFD_INFO.unpack(answer)
        if mask & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return None
