"""The share of wall time that survives, for faults that strike at random at a steady rate.

The formulas are exact for such faults, also for those that strike during a save or a recovery.
The usual `C/T + T/2M` is only their first term, and passes 100% where faults are frequent.
"""

import math
from dataclasses import dataclass

# exp() overflows a little above this, where goodput has long been zero.
_MAX_EXPONENT = 700.0


def goodput(interval_s: float, save_s: float, recover_s: float, mtbf_s: float) -> float:
    """Where every fault goes back to the last checkpoint (Daly, 2006).

    `interval_s` is the training between two saves, without the save. `recover_s` runs from a
    fault until training goes on from the checkpoint, without the work that is redone.
    """
    if (interval_s + save_s + recover_s) / mtbf_s > _MAX_EXPONENT:
        return 0.0
    faults_per_checkpoint = math.expm1((interval_s + save_s) / mtbf_s)
    return interval_s / (faults_per_checkpoint * mtbf_s * math.exp(recover_s / mtbf_s))


def best_interval_s(save_s: float, mtbf_s: float) -> float:
    """The interval with the most `goodput`, of which Young–Daly's is the limit for rare faults.

    With x = interval / MTBF, the derivative is zero where -x - ln(1 - x) = save / MTBF.
    """
    low, high = 0.0, 1.0
    while low < (middle := (low + high) / 2) < high:
        if -middle - math.log1p(-middle) < save_s / mtbf_s:
            low = middle
        else:
            high = middle
    return high * mtbf_s


@dataclass(frozen=True)
class Snapshots:
    every_s: float
    """The training between two snapshots."""
    stall_s: float
    recover_s: float
    host_share: float
    """Of all faults, those that take a host's memory with them, and so cost a checkpoint."""


def goodput_with_snapshots(
    interval_s: float, write_s: float, recover_s: float, mtbf_s: float, snapshots: Snapshots
) -> float:
    """Where only a lost host goes back to a checkpoint, and takes `recover_s`.

    As in the supervisor, the newest snapshot is written `interval_s` after the last commit, while
    training goes on. The one approximation is that this snapshot is half of `every_s` old.
    """
    host_rate = snapshots.host_share / mtbf_s
    other_rate = (1 - snapshots.host_share) / mtbf_s
    # The share of the time between two lost hosts that goes into steps.
    pace = snapshots.every_s / (snapshots.every_s + snapshots.stall_s)
    if other_rate:
        pace = goodput(snapshots.every_s, snapshots.stall_s, snapshots.recover_s, 1 / other_rate)
    if not host_rate:
        return pace
    if recover_s / mtbf_s > _MAX_EXPONENT:
        return 0.0
    cycle_s = interval_s + write_s
    any_commit = math.exp(-host_rate * cycle_s)
    commits = any_commit / -math.expm1(-host_rate * cycle_s)
    # The last commit before the loss holds the state from before its write began.
    kept_s = pace * (commits * cycle_s - any_commit * write_s) - any_commit * snapshots.every_s / 2
    # A fault of either kind during the recovery starts it again.
    recovering_s = mtbf_s * math.expm1(recover_s / mtbf_s)
    return max(kept_s, 0.0) / (1 / host_rate + recovering_s)
