"""The long mode: `python -m tests.sim [SEEDS [FIRST]]`."""

import sys
from collections import Counter

from tests.sim.world import simulate

seeds = int(sys.argv[1]) if sys.argv[1:] else 20_000
first = int(sys.argv[2]) if sys.argv[2:] else 0
counts = sum((simulate(seed) for seed in range(first, first + seeds)), Counter())
print(f"{seeds} seeds passed: {dict(sorted(counts.items()))}")
