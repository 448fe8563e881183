"""The long mode: `python -m tests.sim [SEEDS [FIRST]]`."""

import sys
from collections import Counter

from tests.sim.cluster import ClusterWorld
from tests.sim.world import World, simulate

seeds = int(sys.argv[1]) if sys.argv[1:] else 20_000
first = int(sys.argv[2]) if sys.argv[2:] else 0
for kind, where in ((World, "one host"), (ClusterWorld, "several hosts")):
    counts = sum((simulate(seed, kind) for seed in range(first, first + seeds)), Counter())
    print(f"{seeds} seeds passed on {where}: {dict(sorted(counts.items()))}")
