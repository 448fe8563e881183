"""The stages of a supervised run, and the moves between them.

Recovery has one path: kill the whole generation, wait until it is gone, promote the next one, and
tell it which state to load. A crash, a hang, a NaN and an eviction differ only in the decision.
Every way of ending also goes through KILLING, so nothing outlives a run, and through COMMITTING,
so the newest good state reaches the disk.
"""

from enum import Enum


class Stage(Enum):
    RUNNING = "a generation is live: starting, restoring, training or exiting"
    KILLING = "it has been sent SIGKILL, and may still hold its GPUs or write to memory"
    WAITING = "it is gone; the next awaits the device check, a back-off or a pending write"
    COMMITTING = "no ranks are left, and the last checkpoint is being written"
    ENDED = "the log has its last line"


MOVES = {
    (Stage.WAITING, Stage.RUNNING): "promote the standby, or spawn",
    (Stage.RUNNING, Stage.KILLING): "a fault, a stop, or all ranks have exited",
    (Stage.KILLING, Stage.WAITING): "all gone; restart",
    (Stage.KILLING, Stage.COMMITTING): "all gone or unkillable; the run ends",
    (Stage.WAITING, Stage.COMMITTING): "a stop, or no device to go on with",
    (Stage.COMMITTING, Stage.ENDED): "committed, or given up",
}


class IllegalMove(RuntimeError):
    pass


def diagram() -> str:
    """The table above in Mermaid, as docs/architecture.md shows it."""
    lines = [f"    {old.name} --> {new.name}: {why}" for (old, new), why in MOVES.items()]
    return "\n".join(["stateDiagram-v2", "    [*] --> WAITING", *lines]).replace(";", ",")
