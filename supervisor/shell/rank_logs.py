"""Gives each rank its output files, and copies from them to wherever else they are wanted."""

import json
import os
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ftsup.protocol import events as ev
from ftsup.protocol.config import STDERR, STDOUT, RunConfig
from ftsup.protocol.output import GrowingFile, line_prefix, splits_streams, stream_file
from ftsup.protocol.rundir import RunDir
from ftsup.protocol.text import clip
from ftsup.supervisor.shell.children import last_output

_NAMES = {STDOUT: "stdout.log", STDERR: "stderr.log"}
_POLL_S = 0.05
_BYTES_PER_TURN = 4 << 20
_LAST_COPY_S = 10.0
_LARGEST_ERROR_BYTES = 1 << 20

Copy = tuple[GrowingFile, list[Callable[[bytes], None]]]


class RankLogs:
    def __init__(self, config: RunConfig, run: RunDir, host: str) -> None:
        self.host = host
        self._config, self._options, self._run = config, config.torchrun, run
        self._split = splits_streams(config)
        self._root: Path | None = None
        if self._options.log_dir not in (None, os.devnull):
            name = f"{self._options.rdzv_id or run.name}_{secrets.token_hex(4)}"
            self._root = Path(str(self._options.log_dir), name.replace(os.sep, "_"))
        self._attempts: dict[int, int] = {}
        self._promoted: list[ev.GenerationStarted] = []
        self._closing = threading.Event()
        self._copier = threading.Thread(target=self._serve, name="ftsup-logs", daemon=True)
        if self._split:
            self._copier.start()

    def note_spawn(self, generation: int, restart_count: int) -> None:
        self._attempts[generation] = restart_count

    def on_event(self, event: ev.Event) -> None:
        if self._split and isinstance(event, ev.GenerationStarted):
            self._promoted.append(event)

    def close(self) -> None:
        self._closing.set()
        if self._split:
            self._copier.join(_LAST_COPY_S)

    def streams(self, generation: int, rank: int) -> tuple[str, str] | None:
        """None if both go straight to the rank's log."""
        out, err = (str(stream_file(self._run, generation, rank, each)) for each in _NAMES)
        return (out, err) if self._split else None

    def error_file(self, generation: int, rank: int) -> Path:
        """Where torch's `@record` describes an exception."""
        if self._root is None:
            # A wrapper may start a container, which cannot see the supervisor's descriptors.
            run = RunDir(self._run.location) if self._config.no_python else self._run
            return run.rank_log(generation, rank).with_suffix(".error.json")
        local = self._config.local_rank(rank)
        return self._attempt_folder(generation) / str(local) / "error.json"

    def last_words(self, generation: int, rank: int) -> str:
        """Of a rank that has ended without reporting why."""
        with (
            suppress(OSError, ValueError, LookupError, TypeError, RecursionError),
            self.error_file(generation, rank).open("rb") as file,
        ):
            message = json.loads(file.read(_LARGEST_ERROR_BYTES))["message"]
            return clip(str(message["extraInfo"]["py_callstack"]), 8000)
        paths = [stream_file(self._run, generation, rank, each) for each in (STDERR, STDOUT)]
        paths.append(self._run.rank_log(generation, rank))
        return next(filter(None, map(last_output, paths)), "")

    def _attempt_folder(self, generation: int) -> Path:
        if self._root is None:
            return self._run.generation_logs(generation)
        return self._root / f"attempt_{self._attempts[generation]}"

    def _serve(self) -> None:
        copies: list[Copy] = []
        closing = False
        while not closing:
            closing = self._closing.wait(_POLL_S)
            while self._promoted:
                # A generation is promoted only when the one before it is gone.
                _copy(copies, None)
                event = self._promoted.pop(0)
                ranks = [place.rank for place in event.ranks if place.host == self.host]
                copies = [self._plan(event.generation, r, each) for r in ranks for each in _NAMES]
            _copy(copies, None if closing else _BYTES_PER_TURN)

    def _plan(self, generation: int, rank: int, stream: int) -> Copy:
        options, folder = self._options, self._attempt_folder(generation)
        local = self._config.local_rank(rank)
        sinks: list[Callable[[bytes], None]] = [
            partial(_append, self._run.rank_log(generation, rank))
        ]
        if self._root is not None and options.is_kept(local, stream):
            sinks.append(partial(_append, folder / str(local) / _NAMES[stream]))
        words = options.duplicate_filters(stream)
        if words and options.is_teed(local, stream) and options.is_shown(local, stream):
            path, prefix = folder / f"filtered_{_NAMES[stream]}", line_prefix(self._config, rank)
            sinks.append(partial(_append_matches, path, prefix, [w.encode() for w in words]))
        for sink in sinks:
            sink(b"")
        return GrowingFile(stream_file(self._run, generation, rank, stream)), sinks


def _copy(copies: list[Copy], at_most_bytes: int | None) -> None:
    for source, sinks in copies:
        for chunk in source.chunks(at_most_bytes):
            for sink in sinks:
                sink(chunk)


def _append(path: Path, data: bytes) -> None:
    # A full disk costs these copies, and nothing else.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(data)


def _append_matches(path: Path, prefix: bytes, words: list[bytes], data: bytes) -> None:
    lines = [line for line in data.splitlines(True) if any(word in line for word in words)]
    _append(path, b"".join(prefix + line for line in lines))
