"""The user's code: what a checkpoint notes of it, and whether it changes during a run."""

import os
from contextlib import suppress
from pathlib import Path

import xxhash

from ftsup.protocol.config import RunConfig
from ftsup.supervisor.api_use import calls_init

_MOST_FILES = 200
_LARGEST_FILE_BYTES = 4 << 20


def source_files(config: RunConfig) -> list[Path]:
    """The script and the Python files beside it."""
    if config.script is None:
        return []
    path = Path(config.cwd or ".", config.script)
    if config.module:
        path = Path(config.cwd or ".", *config.script.split("."))
        path = path / "__main__.py" if path.is_dir() else path.with_name(f"{path.name}.py")
    if not os.path.isfile(path):
        return []
    beside = [] if config.no_python else sorted(set(path.parent.glob("*.py")) - {path})
    return [path, *beside[:_MOST_FILES]]


def mentions_api(config: RunConfig) -> bool:
    """Whether the script looks as if it will call `ftsup.init()`."""
    cwd, scripts = Path(config.cwd or "."), source_files(config)[:1]
    if config.no_python:
        # As in `--no-python uv run train.py`.
        scripts += [cwd / word for word in config.args if word.endswith(".py")]
    return any(calls_init(script, cwd if config.module else script.parent) for script in scripts)


def source_hashes(files: list[Path]) -> dict[str, str]:
    hashes = {}
    for path in files:
        with suppress(OSError):
            if path.is_file() and path.stat().st_size <= _LARGEST_FILE_BYTES:
                name = os.fsencode(path.name).decode(errors="replace")
                hashes[name] = xxhash.xxh3_64_hexdigest(path.read_bytes())
    return hashes


def changed_names(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return sorted(name for name, digest in before.items() if after.get(name) != digest)


class SourceWatch:
    def __init__(self, config: RunConfig) -> None:
        self._files = source_files(config)
        self._stamps = self._read_stamps()
        self._hashes = source_hashes(self._files)

    def _read_stamps(self) -> list[tuple[int, int]]:
        stamps = []
        for path in self._files:
            with suppress(OSError):
                status = path.stat()
                stamps.append((status.st_mtime_ns, status.st_size))
        return stamps

    def changes(self) -> list[str]:
        """Since the last call. A file that was only touched has not changed."""
        before, self._stamps = self._stamps, self._read_stamps()
        if before == self._stamps:
            return []
        old, self._hashes = self._hashes, source_hashes(self._files)
        return changed_names(old, self._hashes)
