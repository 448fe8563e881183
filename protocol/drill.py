"""What `ftsup drill` tells the ranks of its runs, and what they tell it."""

import msgspec

DRILL_VARIABLE = "FTSUP_DRILL"
GATE_NAME = "drill.gate"
FACTS_NAME = "drill.json"


def result_name(rank: int) -> str:
    """Of the file with a hash of the rank's models and optimizers after the last step."""
    return f"drill.rank-{rank}"


class DrillOrder(msgspec.Struct):
    steps: int
    """The script ends once this many are done."""
    hold_at: int
    """In this step the ranks wait for the gate file, so that a standby has time to start."""
    is_reference: bool = False
    """The script runs as plain PyTorch would: no warm-up, and nothing saved, restored or undone."""


class DrillFacts(msgspec.Struct):
    """What rank 0 sees in its process as it passes the gate."""

    ddp: bool = False
    warmup: bool = False
    untracked: list[str] = []
    """Class names of objects that hold training state and are not tracked."""
    deterministic: bool = False
    gpu_used_bytes: int | None = None
    """By all processes on its GPU, a hot standby among them."""
    gpu_total_bytes: int | None = None
    tracks: bool = False
