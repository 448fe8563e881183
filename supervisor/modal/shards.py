"""FineWeb-edu on the data Volume, downloaded once for all runs.

A shard counts only with its receipt, which is written after the shard itself has been committed.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from ftsup.protocol.errors import UsageError
from ftsup.protocol.reading import retried
from ftsup.supervisor.modal.job import DATA_MOUNT, FINEWEB, in_container
from ftsup.supervisor.modal.record import Blob
from ftsup.supervisor.modal.shelf import blocks_of, pour
from ftsup.supervisor.shell.children import python_command

# Another process, since the downloader is the trainer's.
_DOWNLOADER = "ftsup.cli.modal.downloader"


def ensure_shards(names: list[str], commit: Callable[[], object], read_back: bool) -> int:
    """Returns how many had to be downloaded."""
    folder = _folder()
    missing = [name for name in names if not _is_whole(folder / name, read_back)]
    for name in missing:
        folder.mkdir(parents=True, exist_ok=True)
        _receipt(folder / name).unlink(missing_ok=True)
        # The hub's client locks and renames, which takes a real disk.
        with tempfile.TemporaryDirectory() as scratch:
            command = [*python_command(_DOWNLOADER), name, scratch]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise UsageError(done.stdout.strip() or done.stderr.strip()[-500:])
            with Path(scratch, name).open("rb") as source, (folder / name).open("wb") as target:
                receipt = pour(blocks_of(source), target, name)
        commit()
        _receipt(folder / name).write_bytes(msgspec.json.encode(receipt))
    if missing:
        commit()
    return len(missing)


def link_shards(names: list[str]) -> None:
    """A folder of this run's shards alone, since other runs add theirs to the Volume."""
    links = in_container(FINEWEB)
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir(parents=True)
    for name in names:
        (links / name).symlink_to(_folder() / name)


def _folder() -> Path:
    return in_container(DATA_MOUNT) / "fineweb-edu"


def _receipt(shard: Path) -> Path:
    return shard.with_name(f".{shard.name}.json")


@retried
def _is_whole(shard: Path, read_back: bool) -> bool:
    try:
        receipt = msgspec.json.decode(_receipt(shard).read_bytes(), type=Blob)
        if not read_back:
            return shard.stat().st_size == receipt.bytes
        with shard.open("rb") as file:
            return pour(blocks_of(file), None, shard.name) == receipt
    except (FileNotFoundError, msgspec.DecodeError, ValueError):
        return False
