"""How many spare hosts a job needs while its lost ones are being repaired."""

import itertools
import math
from statistics import NormalDist

# Above this mean the Poisson sum is long, and the normal distribution is within one host of it.
_NORMAL_FROM = 10_000


def spare_hosts(in_repair: float, confidence: float) -> int:
    """The fewest with which a lost host finds a spare free, with that probability.

    Whatever the spread of repair times, the number in repair is Poisson with mean `in_repair`.
    """
    if in_repair == 0:
        return 0
    if in_repair > _NORMAL_FROM:
        return math.ceil(NormalDist(in_repair, math.sqrt(in_repair)).inv_cdf(confidence)) + 1
    # In logarithms, since exp(-mean) alone is zero from a mean of 746 on.
    chances = (
        math.exp(busy * math.log(in_repair) - in_repair - math.lgamma(busy + 1))
        for busy in itertools.count()
    )
    totals = itertools.accumulate(chances)
    return next(spares for spares, total in enumerate(totals, 1) if total >= confidence)
