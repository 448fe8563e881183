"""Reads torch's flight recorder, for gloo and NCCL, without ever importing torch itself."""

import sys
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import msgspec

from ftsup.protocol.messages import Operation

# What `ftsup.init()` gives its process group. Hangs are the supervisor's to find.
OWN_GROUP_TIMEOUT_S = 7 * 86400.0
_DEFAULT_TIMEOUTS_S = {"cpu": 1800.0, "cuda": 600.0}
_OPERATIONS_SENT = 1000
# ftsup's own gloo groups between hosts. They have no name, and show nothing of the job's progress.
_own_groups: set[str] = set()


class _Status(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _Entry(msgspec.Struct):
    process_group: list[str]
    collective_seq_id: int
    profiling_name: str
    time_created_ns: int
    pg_id: int = -1
    retired: bool = False
    state: str = ""
    is_p2p: bool = False


class _Dump(msgspec.Struct):
    pg_status: dict[str, _Status] = {}
    entries: list[_Entry] = []


_decode = msgspec.json.Decoder(_Dump, strict=False).decode


def _dumpers() -> list[Callable[[bool, bool], bytes]]:
    c10d = sys.modules.get("torch._C._distributed_c10d")
    if not _groups():
        return []
    names = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
    return [getattr(c10d, name) for name in names if hasattr(c10d, name)]


def _groups() -> list[Any]:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return [] if world is None else list(world.pg_map)


def pass_over_own_groups() -> None:
    """Call once each of them has run a collective."""
    for dump in full_dumps()[:1]:
        _own_groups.update(str(each.pg_id) for each in _decode(dump).entries if _is_own(each))


def _is_own(entry: _Entry) -> bool:
    return not any(entry.process_group)


def counters() -> tuple[int, bool]:
    """Collectives completed, and whether one is outstanding. It takes some microseconds."""
    by_backend = [_decode(dump(False, False)).pg_status for dump in _dumpers()]
    for of_gloo in by_backend[:1]:
        for own in of_gloo.keys() & _own_groups:
            del of_gloo[own]
    groups = [group for statuses in by_backend for group in statuses.values()]
    completed = sum(max(group.last_completed_collective, 0) for group in groups)
    waiting = any(g.last_enqueued_collective > g.last_completed_collective for g in groups)
    return completed, waiting


def full_dumps() -> list[bytes]:
    return [dump(True, False) for dump in _dumpers()]


def operations(dumps: list[bytes], step_starts: list[tuple[float, int]]) -> list[Operation]:
    """The latest collectives. `step_starts` holds the wall time at which recent steps began."""
    entries = [entry for dump in dumps for entry in _decode(dump).entries if not _is_own(entry)]
    entries.sort(key=lambda entry: entry.time_created_ns)
    times = [time for time, _ in step_starts]
    found = []
    for entry in entries[-_OPERATIONS_SENT:]:
        issued_at = entry.time_created_ns / 1e9
        index = bisect_right(times, issued_at)
        backend, _, name = entry.profiling_name.rpartition(":")
        found.append(
            Operation(
                group=f"{backend}:{entry.process_group[0]}",
                sequence=-1 if entry.is_p2p else entry.collective_seq_id,
                name=name.strip("_"),
                done=entry.retired or entry.state == "completed",
                step=step_starts[index - 1][1] if index else None,
                issued_at=issued_at,
            )
        )
    return found


def group_timeout_s() -> float | None:
    """The longest timeout that the script chose for a process group, if it chose any."""
    chosen = []
    for group in _groups():
        for device in group._device_types:
            timeout = getattr(
                getattr(group._get_backend(device), "options", None), "_timeout", None
            )
            seconds = timeout.total_seconds() if timeout else None
            if seconds and seconds not in (OWN_GROUP_TIMEOUT_S, *_DEFAULT_TIMEOUTS_S.values()):
                chosen.append(seconds)
    return max(chosen, default=None)
