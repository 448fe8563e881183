"""How long recent steps have taken, from which the limit on silence is learned."""

from collections import deque
from statistics import median

_STEPS_KEPT = 100
_CALM_STEPS_TO_COMPARE = 10
# Under the limit's own factor, so that a step as slow as any that is kept still gets through.
_LARGEST_DISCOUNT = 2.0


class Pace:
    """A step is crowded if a standby was starting beside it, and else calm."""

    def __init__(self) -> None:
        self._steps: deque[tuple[float, bool]] = deque(maxlen=_STEPS_KEPT)
        self.slowest_s = self.slowest_if_calm_s = 0.0

    def __len__(self) -> int:
        return len(self._steps)

    def note(self, seconds: float, crowded: bool) -> None:
        self._steps.append((seconds, crowded))
        self.slowest_s = max(self._steps)[0]
        self.slowest_if_calm_s = self._slowest_if_calm_s()

    def _slowest_if_calm_s(self) -> float:
        """A crowded step counts without the slow-down that crowded steps have in common."""
        crowded = [seconds for seconds, is_crowded in self._steps if is_crowded]
        calm = [seconds for seconds, is_crowded in self._steps if not is_crowded]
        if not crowded or len(calm) < _CALM_STEPS_TO_COMPARE or not (usual_s := median(calm)):
            return self.slowest_s
        discount = min(max(median(crowded) / usual_s, 1.0), _LARGEST_DISCOUNT)
        return max(*calm, max(crowded) / discount)
