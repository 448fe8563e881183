"""Warns when the log shows that a redone step had another loss than the first time."""

import math
from collections.abc import Callable

from ftsup.protocol import events as ev
from ftsup.protocol.fold import RunState
from ftsup.protocol.redo import Mismatch

# A relative difference below this is more likely rounding than lost state.
_ROUNDING = 1e-4


class InexactWarner:
    """Give it each event once `run` has it."""

    def __init__(self, run: RunState, write: Callable[[ev.Event], object]) -> None:
        self._run, self._write, self._told = run, write, len(run.mismatches)

    def on_event(self, event: ev.Event) -> None:
        if len(self._run.mismatches) > self._told:
            self._told += 1
            self._write(
                ev.Notice(event.t, _warning(self._run, self._run.mismatches[-1]), "warning")
            )


def _warning(run: RunState, mismatch: Mismatch) -> str:
    tracked = run.described is None or run.described.protection != "restart"
    kept_by = "job.track() was not given" if tracked else "the script's own checkpoint leaves out"
    state = [
        f"state that {kept_by}, such as a scheduler, a random generator, the data loader's "
        "position or a running mean"
    ]
    if run.last_rollback is not None:
        state.append("a script that acts on job.last_rollback")
    rounding = ["kernels that are not deterministic"]
    if run.world_size > 1:
        rounding.append("DDP without a warm-up")
    is_slight = math.isclose(mismatch.loss, mismatch.first_loss, rel_tol=_ROUNDING)
    causes = [*rounding, *state] if is_slight else [*state, *rounding]
    return (
        f"the recovery is not exact: {mismatch.describe()}. Likely causes: {'; '.join(causes)}; "
        "code, data or arguments that have changed. `ftsup drill` looks for untracked objects"
    )
