"""The memory in which snapshots outlive their ranks, and how much of it there is."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from ftsup.protocol.config import MAX_RANKS
from ftsup.protocol.launch import MemoryHandle
from ftsup.protocol.snapshot import SnapshotMemory, control_bytes
from ftsup.protocol.units import format_bytes

# The rest is left for the job's own growth, and for the page cache that checkpoints pass through.
USABLE_SHARE = 0.7
_CGROUP = Path("/sys/fs/cgroup")


class OwnedMemory:
    """A file with no name, so it lasts exactly as long as the supervisor and its ranks."""

    def __init__(self, ranks: int, with_replicas: bool = False) -> None:
        self.folder: str | None = None
        """Where it lies, if it is not an anonymous memory file and so has a size limit."""
        try:
            fd = os.memfd_create("ftsup-snapshots")
        except (AttributeError, OSError):
            self.folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
            fd, path = tempfile.mkstemp(prefix="ftsup-", dir=self.folder)
            os.unlink(path)
        os.ftruncate(fd, control_bytes(ranks))
        self.pages = SnapshotMemory(fd, ranks, with_replicas)
        self._problem: str | None = None
        try:
            os.ftruncate(fd, self.pages.fetched_offset(MAX_RANKS if with_replicas else 0))
        except OSError as error:
            self._problem = f"cannot make a large sparse file ({error.strerror}); see `ulimit -f`"
        self.handle = MemoryHandle(fd, os.fstat(fd).st_ino, os.getpid(), ranks, with_replicas)

    def room(self) -> tuple[int, str]:
        """Bytes that snapshots may take, and what limits them."""
        room, limit = int(USABLE_SHARE * available_bytes()), "free memory"
        if self.folder is not None and (free := shutil.disk_usage(self.folder).free) < room:
            return free, self.folder
        return room, limit

    def problem_with(self, snapshot_bytes: int) -> str | None:
        # Each slot has some slack for the values that are not tensors.
        needed = self.pages.slots * (snapshot_bytes + self.pages.ranks * (1 << 20))
        room, limit = self.room()
        if self._problem is None and needed > room:
            return f"they need {format_bytes(needed)}, and {limit} allows {format_bytes(room)}"
        return self._problem


def available_bytes() -> int:
    """The least that the machine and this process's control groups have left."""
    available = [int(psutil.virtual_memory().available)]
    names = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))
    for folder in _memory_groups():
        for limit, usage in names:
            with suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = _read_counts(folder / "memory.stat")
                # The page cache is charged to the group, but gives way.
                available.append(
                    left + counts.get("inactive_file", 0) + counts.get("active_file", 0)
                )
    return max(min(available), 0)


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for memory, in this control group if it tells."""
    paths = [folder / "memory.events" for folder in _memory_groups()[:1]]
    for path in (*paths, Path("/proc/vmstat")):
        if (kills := _read_counts(path).get("oom_kill")) is not None:
            return kills
    return 0


def _memory_groups() -> list[Path]:
    """Innermost first."""
    with suppress(OSError, ValueError):
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        paths = {kind: path for _, kind, path in lines}
        kind = "memory" if "memory" in paths else ""
        own = _CGROUP / kind / paths.get(kind, "").lstrip("/")
        return [folder for folder in (own, *own.parents) if folder.is_relative_to(_CGROUP)]
    return []


def _read_counts(path: Path) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError):
        return {}
