"""Checks, before a run starts, that its directory can hold checkpoints safely."""

import shutil
import tempfile
from pathlib import Path

from ftsup.protocol.errors import UsageError
from ftsup.protocol.units import format_bytes
from ftsup.supervisor.store.commit import sync


def check_storage(folder: Path) -> None:
    """Do what a commit does, in small."""
    try:
        with tempfile.TemporaryDirectory(prefix=".deleting-probe-", dir=folder) as scratch:
            first = Path(scratch, "written")
            first.mkdir()
            (first / "data").write_bytes(bytes(4096))
            sync(first / "data")
            sync(first)
            first.rename(Path(scratch, "committed"))
    except OSError as error:
        raise UsageError(
            f"cannot write, sync and rename in {folder}: {error.strerror}. "
            "Free some space, or choose another --run-dir"
        ) from None


def space_warning(folder: Path, checkpoint_bytes: int, keep: int, present: int) -> str | None:
    """A new checkpoint is written before the oldest is pruned, so one more than `keep` must fit."""
    needed = checkpoint_bytes * max(keep + 1 - present, 1)
    free = shutil.disk_usage(folder).free
    if needed <= free:
        return None
    return (
        f"checkpoints will need {format_bytes(needed)} more, and the disk has "
        f"{format_bytes(free)} free; free some space, or lower --keep"
    )
