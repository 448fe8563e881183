"""Whether a disturbed run computed what the undisturbed one did, and if not, the likely cause."""

import math

import msgspec

from ftsup.protocol.drill import DrillFacts
from ftsup.protocol.fold import RunState

# A first difference below this share of the loss looks like sums taken in another order.
_ROUNDING = 1e-5
UNREPEATABLE = ("nondeterministic_kernels", "unseeded")
"""The causes that have nothing to do with a recovery."""


class Comparison(msgspec.Struct):
    matched: bool | None = None
    """None where there is nothing to compare."""
    losses_compared: int = 0
    digest_matched: bool | None = None
    first_differing_step: int | None = None
    expected_loss: float | None = None
    loss: float | None = None

    @property
    def is_rounding(self) -> bool:
        if self.loss is None or self.expected_loss is None:
            return False
        return math.isclose(self.loss, self.expected_loss, rel_tol=_ROUNDING)


class Cause(msgspec.Struct):
    name: str
    text: str


def digest_of(run: RunState) -> str | None:
    return run.ended.state_digest if run.ended else None


def losses_of(run: RunState) -> dict[int, float]:
    pairs = zip(run.losses.steps, run.losses.values, strict=True)
    return {step: loss for step, loss in pairs if math.isfinite(loss)}


def compare(
    undisturbed: RunState, disturbed: RunState, digests: tuple[str | None, str | None] | None = None
) -> Comparison:
    """Bit for bit. A loss that only one of them has is a difference.

    `digests` are of the two final states, and by default those of the last checkpoints.
    """
    expected, got, result = losses_of(undisturbed), losses_of(disturbed), Comparison()
    steps = sorted(expected.keys() | got.keys())
    result.losses_compared = len(steps)
    first = next((step for step in steps if expected.get(step) != got.get(step)), None)
    if first is not None:
        result.first_differing_step = first
        result.expected_loss, result.loss = expected.get(first), got.get(first)
    expected_digest, digest = digests or (digest_of(undisturbed), digest_of(disturbed))
    if expected_digest is not None:
        result.digest_matched = expected_digest == digest
    if steps or result.digest_matched is not None:
        result.matched = first is None and result.digest_matched is not False
    return result


def differs_by_itself(difference: Comparison, facts: DrillFacts, on_cuda: bool) -> Cause:
    """For runs that part ways where no fault has touched them."""
    start = "the job differs from run to run even without a fault"
    at_once = difference.first_differing_step == 0 and not difference.is_rounding
    if on_cuda and not facts.deterministic and not at_once:
        return Cause(
            "nondeterministic_kernels",
            f"{start}, probably through nondeterministic kernels. To see whether recovery is "
            "exact, drill with torch.use_deterministic_algorithms(True), or with "
            "deterministic = true for the built-in trainer",
        )
    if difference.is_rounding:
        return Cause(
            "nondeterministic_kernels",
            f"{start}, by rounding: probably a nondeterministic kernel, or threads that add in "
            "a changing order",
        )
    return Cause(
        "unseeded",
        f"{start}, probably through randomness with no seed. Seed torch, NumPy and random "
        "before building the model",
    )


def differs_before_the_fault(facts: DrillFacts) -> Cause:
    """For a job that repeats itself exactly, as long as nothing of it is saved or undone."""
    if not facts.warmup:
        return Cause(
            "changed_by_saving",
            "saving the state changes the run, with no fault. Probably a tracked object's "
            "state_dict() has a side effect, such as drawing a random number",
        )
    named = f" ({', '.join(facts.untracked)})" if facts.untracked else ""
    return Cause(
        "warmup_side_effect",
        f"the warm-up changes the run, with no fault: it moves something that is not tracked{named}"
        ", such as a data iterator or a plain variable. Track that, or keep the warm-up off it",
    )


def differs_after_recovery(
    difference: Comparison, facts: DrillFacts, tracked: bool, ranks: int
) -> Cause:
    """For a job that repeats itself exactly until it is restarted."""
    # The sum of two numbers is the same in either order, so it takes three ranks.
    reordered = facts.ddp and not facts.warmup and ranks > 2
    small = difference.is_rounding or difference.first_differing_step is None
    if reordered and (difference.is_rounding or (small and not facts.untracked)):
        how = "pass warmup= to job.steps()" if tracked else "use job.track()"
        return Cause(
            "ddp_without_warmup",
            "DDP with no warm-up: it regroups its gradients after a process's first step, so a "
            f"restarted rank adds them in another order. It is only rounding; to be exact, {how}",
        )
    if not tracked:
        return Cause(
            "untracked_state",
            "the script's own checkpoint leaves out some state, such as the optimizer, the "
            "schedule, random generators or the data position. job.track() would keep them",
        )
    suspects = "such as a scheduler, a random generator, a data iterator or a plain variable"
    if facts.untracked:
        suspects = f"and these are not tracked: {', '.join(facts.untracked)}"
    return Cause(
        "untracked_state",
        f"untracked state. Something that changes from step to step starts afresh after a "
        f"restart, {suspects}. Pass it to job.track(), or compute it from the step",
    )
