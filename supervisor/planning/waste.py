"""The share of wall time that survives, for faults that strike at random at a steady rate.

The formulas are exact for such faults, also for those that strike during a save or a recovery.
The usual `C/T + T/2M` is only their first term, and passes 100% where faults are frequent.
"""

import math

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
