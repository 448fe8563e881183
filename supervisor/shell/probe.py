"""Looks at ranks from outside: whether they are stopped or starved, and where they are stuck."""

import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from ftsup.protocol.launch import STACK_SIGNAL
from ftsup.supervisor.core.inputs import Probed
from ftsup.supervisor.shell.children import last_output
from ftsup.supervisor.shell.lineage import is_stopped, send_signal

_STACK_WAIT_S = 0.5
_STACK_BYTES = 32_000
# Probes further apart than this belong to different silences.
_SAME_SILENCE_S = 0.5
_STOPPED, _IN_DISK_SLEEP = b"T", b"D"
EXIT_CODE_FIELD = 49
"""Of `stat_fields`."""


class Prober:
    """For one generation."""

    def __init__(self, generation: int) -> None:
        self._generation = generation
        self._probed_at = 0.0
        self._queued_s: dict[int, float] = {}

    def probe(self, pids: dict[int, int], store: int | None) -> Probed:
        now = time.monotonic()
        elapsed_s, self._probed_at = now - self._probed_at, now
        stopped, starved_s = set(), 0.0
        for rank, pid in pids.items():
            state, queued_s = _state(pid), _queued_s(pid)
            if state is None:
                continue
            waited_s = queued_s - self._queued_s.get(rank, queued_s)
            self._queued_s[rank] = queued_s
            if state == _STOPPED:
                stopped.add(rank)
            elif state == _IN_DISK_SLEEP:
                waited_s = elapsed_s
            if elapsed_s < _SAME_SILENCE_S:
                starved_s = max(starved_s, waited_s)
        suspended = len(stopped) == len(pids) and store is not None and is_stopped(store)
        return Probed(self._generation, frozenset(stopped), starved_s, suspended)


def _read_proc(pid: int, name: str) -> bytes:
    """Every rank is probed on every tick of a silence, for which psutil is too slow."""
    fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


def stat_fields(pid: int) -> list[bytes]:
    """From the state on. That follows the name, which may itself hold brackets and spaces."""
    return _read_proc(pid, "stat").rpartition(b")")[2].split()


def _state(pid: int) -> bytes | None:
    """The kernel's letter for it, or None if the process is gone."""
    try:
        return stat_fields(pid)[0]
    except (OSError, IndexError):
        # Not every system has /proc.
        return _STOPPED if is_stopped(pid) else None


def _queued_s(pid: int) -> float:
    """How long the main thread has been ready to run with no core to run on."""
    try:
        return int(_read_proc(pid, "schedstat").split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


def read_stacks(files: dict[int, Path], by_signal: dict[int, int]) -> dict[int, str]:
    """`by_signal` has the pids of ranks that must first dump theirs, which needs no GIL."""
    for rank, pid in by_signal.items():
        with suppress(OSError):
            files[rank].write_bytes(b"")
        _signal_main_thread(pid, STACK_SIGNAL)
        if _state(pid) == _IN_DISK_SLEEP:
            # It takes no signal now and its frames stand still, so the kernel may pick another.
            send_signal(pid, STACK_SIGNAL)
        # A stopped rank handles the signal first thing when it wakes.
        send_signal(pid, signal.SIGCONT)
    deadline = time.monotonic() + _STACK_WAIT_S
    stacks: dict[int, str] = {}
    while time.monotonic() < deadline:
        before = stacks
        stacks = {rank: last_output(files[rank], _STACK_BYTES) for rank in by_signal}
        if all(stacks.values()) and stacks == before:
            break
        time.sleep(0.005)
    return {rank: last_output(path, _STACK_BYTES) for rank, path in files.items()}


def _signal_main_thread(pid: int, number: int) -> None:
    """Any other thread would read the main thread's frames while they change, and could crash."""
    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
    if tgkill is None or tgkill(pid, pid, number) != 0:
        send_signal(pid, number)
