"""The doctor's look at memory, storage, the kernel and the network."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ftsup.cli.doctor.check import Check
from ftsup.protocol.config import RunConfig
from ftsup.protocol.errors import UsageError
from ftsup.protocol.rundir import RunDir
from ftsup.protocol.snapshot import SLOTS
from ftsup.protocol.text import count
from ftsup.protocol.units import format_bytes
from ftsup.supervisor.host import features
from ftsup.supervisor.host.memory import OwnedMemory, available_bytes
from ftsup.supervisor.host.storage import check_storage, space_warning
from ftsup.supervisor.shell.children import python_command
from ftsup.supervisor.shell.environment import LOOPBACK, job_environment
from ftsup.supervisor.store.catalog import scan

_SMALL_SHM_BYTES = 256 << 20


def check_memory(config: RunConfig, state_bytes: int | None) -> tuple[list[Check], str | None]:
    """Also returns why there would be no snapshots."""
    try:
        memory = OwnedMemory(config.nproc_per_node)
    except OSError as error:
        text = f"cannot make shared memory ({error.strerror}); see /dev/shm and `ulimit -f`"
        return [Check("memory", "fail", text)], "there is no shared memory"
    problem, (room, _) = memory.problem_with(state_bytes or 0), memory.room()
    os.close(memory.handle.fd)
    text = f"{format_bytes(available_bytes())} free; snapshots may take {format_bytes(room)}"
    if state_bytes is None:
        text += f", enough for {format_bytes(room / SLOTS)} of state"
    else:
        text += f" and need about {format_bytes(SLOTS * state_bytes)}"
    checks = [Check("memory", "warn" if problem and config.snapshots != "off" else "ok", text)]
    if memory.folder is None:
        checks.append(Check("memfd", "ok", "snapshots are not limited by /dev/shm"))
    else:
        checks.append(Check("memfd", "warn", f"missing, so snapshots must fit in {memory.folder}"))
    with suppress(OSError):
        checks.append(judge_shm(shutil.disk_usage("/dev/shm").free))
    return checks, problem


def judge_shm(free_bytes: int) -> Check:
    text = f"{format_bytes(free_bytes)} free"
    if free_bytes >= _SMALL_SHM_BYTES:
        return Check("/dev/shm", "ok", text)
    text += ", which NCCL and DataLoader workers can outgrow; in Docker, pass --shm-size=8g"
    return Check("/dev/shm", "warn", text)


def check_folder(path: Path, keep: int, state_bytes: int | None) -> list[Check]:
    """`path` need not exist: the nearest folder above it is tried instead."""
    with suppress(FileNotFoundError, NotADirectoryError):
        os.lstat(path)  # Raises for a name that is too long, or a folder that is closed to us.
    folder = next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
    if not os.path.isdir(folder):
        text = f"{folder} is not a directory; choose another --run-dir"
        return [Check("run directory", "fail", text)]
    run, checks = RunDir(path), []
    if (holder := run.holder()) and holder.is_alive():
        text = f"in use by the supervisor with pid {holder.pid}; stop it, or choose another"
        checks.append(Check("run directory", "fail", text))
    try:
        check_storage(folder)
    except UsageError as error:
        return [*checks, Check("run directory", "fail", str(error))]
    kind = features.file_system_of(folder)
    where = f"{path} is on {kind or 'an unknown file system'}"
    if problem := features.lock_problem(folder):
        text = f"{where}: {problem}, so take care that no two hosts start the same run"
        checks.append(Check("run directory", "warn", text))
    elif kind in ("tmpfs", "ramfs"):
        text = f"{where}, so checkpoints take memory and die with the host; choose a disk"
        checks.append(Check("run directory", "warn", text))
    else:
        checks.append(Check("run directory", "ok", f"{where}; rename, fsync and locks work"))
    present = len(scan(run)) if os.path.isdir(run.checkpoints) else 0
    return [*checks, _check_space(folder, keep, state_bytes, present)]


def _check_space(folder: Path, keep: int, state_bytes: int | None, present: int) -> Check:
    free = shutil.disk_usage(folder).free
    if state_bytes is None:
        return Check("disk", "ok", f"{format_bytes(free)} free")
    if warning := space_warning(folder, state_bytes, keep, present):
        # Saves fail for good once the disk is full, as pruning comes only after a commit.
        return Check("disk", "fail", warning)
    needed = format_bytes((keep + 1) * state_bytes)
    text = f"{format_bytes(free)} free; {count(keep, 'checkpoint')} and a new one take {needed}"
    return Check("disk", "ok", text)


def check_kernel() -> list[Check]:
    working = features.process_features(python_command(features.__name__))
    meanings = {
        "subreaper": (
            "a dead rank's children pass to the supervisor",
            "missing; a dead rank's children are found by scanning for them",
        ),
        "parent-death": (
            "ranks die with a killed supervisor",
            "missing; a guardian process ends the ranks of a killed supervisor",
        ),
    }
    return [
        Check(name, "ok", good) if name in working else Check(name, "warn", bad)
        for name, (good, bad) in meanings.items()
    ]


def check_loopback(config: RunConfig) -> Check:
    variable = "GLOO_SOCKET_IFNAME"
    interface = job_environment(config)[variable].split(",")[0]
    if problem := features.loopback_problem(LOOPBACK, interface):
        return Check("loopback", "fail", f"{problem}; bring it up, and check {variable}")
    return Check("loopback", "ok", f"ranks can meet on {LOOPBACK}")
