"""Where things lie in a run directory, and which run a command means."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ftsup.protocol.errors import UsageError

RUNS = Path("runs")
MIRRORS = RUNS / "modal"
"""Copies of runs that are on Modal."""


class Holder(msgspec.Struct):
    """`supervisor.json`: who holds the run, and where it takes requests."""

    host: str
    pid: int
    started_after_boot_s: float
    """Tells the supervisor from a later process that got the same pid."""
    endpoint: str

    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def is_alive(self) -> bool:
        started = process_start(self.pid) if self.is_here() else None
        return started is not None and abs(started - self.started_after_boot_s) < 2


def process_start(pid: int) -> float | None:
    """When the process started, on a clock that cannot be set. None if it is gone."""
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return process.create_time() - psutil.boot_time()
    except (psutil.Error, ValueError, OverflowError):
        return None


@dataclass(frozen=True)
class RunDir:
    path: Path

    @property
    def name(self) -> str:
        return os.fsencode(self.path.absolute().name).decode(errors="replace")

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def supervisor_log(self) -> Path:
        return self.logs / "supervisor.log"

    @property
    def holder_file(self) -> Path:
        return self.path / "supervisor.json"

    @property
    def modal_file(self) -> Path:
        """Only in the copy of a run that is on Modal."""
        return self.path / "modal.json"

    def generation_logs(self, generation: int) -> Path:
        return self.logs / f"gen-{generation:03d}"

    def rank_log(self, generation: int, rank: int) -> Path:
        return self.generation_logs(generation) / f"rank-{rank}.log"

    def rank_stack(self, generation: int, rank: int) -> Path:
        """Every thread's stack, dumped when the job seemed to hang."""
        return self.generation_logs(generation) / f"rank-{rank}.stack"

    def rank_collectives(self, generation: int, rank: int) -> Path:
        """The flight recorder, dumped when the job seemed to hang."""
        return self.generation_logs(generation) / f"rank-{rank}.collectives.json"

    def holder(self) -> Holder | None:
        try:
            return msgspec.json.decode(self.holder_file.read_bytes(), type=Holder)
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    def is_live(self) -> bool:
        holder = self.holder()
        return holder is not None and holder.is_alive()

    def is_run(self) -> bool:
        return os.path.isfile(self.events) or os.path.isdir(self.checkpoints)


def list_runs() -> list[RunDir]:
    """The runs under `runs/`, oldest first."""
    runs = [RunDir(log.parent) for log in RUNS.glob("*/events.jsonl")]
    return sorted(runs, key=lambda run: run.events.stat().st_mtime)


def find_run(name: str | None, to_change: bool = False) -> RunDir:
    """The run that RUN names; left out, the one live run, else the newest."""
    if name is not None:
        for path in (Path(name), RUNS / name):
            if (run := RunDir(path)).is_run():
                if to_change and run.modal_file.exists() and not run.is_live():
                    raise UsageError(
                        f"{path} is only the copy of a run on Modal; "
                        f"use the same command under `ftsup modal`, with the name {run.name}"
                    )
                return run
        known = ", ".join(run.name for run in list_runs()[-5:])
        hint = f"the newest under runs/ are: {known}" if known else "start one with `ftsup start`"
        raise UsageError(f"{name} is neither a run directory nor a name under runs/; {hint}")
    runs = list_runs()
    if not runs:
        raise UsageError(
            "there is no run under runs/; start one with `ftsup start`, or name a run directory"
        )
    live = [run for run in runs if run.is_live()]
    if to_change and len(live) > 1:
        raise UsageError(f"several runs are live; name one of {', '.join(r.name for r in live)}")
    return (live or runs)[-1]


def find_log(name: str | None) -> Path:
    """The event log that RUN_OR_LOG names."""
    if name is not None and os.path.isfile(name):
        return Path(name)
    return find_run(name).events


def replace_file(path: Path, data: bytes) -> None:
    """Write `path` so that a reader, or a crash, sees the old content or the new."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
