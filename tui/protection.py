"""The protection that is really in force, in words. Status, report and dashboard share them."""

from ftsup.protocol.summary import Summary
from ftsup.protocol.text import count
from ftsup.tui import words

_MOST_MISMATCHES = 3


def in_force(summary: Summary) -> str:
    """What a fault in a running job would fall back to."""
    if summary.protection is None:
        return ""
    if summary.protection == "restart":
        return "restarts only"
    if summary.snapshot_step is None:
        text = "no snapshot yet" if summary.protection == "memory" else "checkpoints only"
        at_risk = summary.steps_at_risk
        return f"{text} ({count(at_risk, 'step')} at risk)" if at_risk else text
    age = f"{count(summary.step - summary.snapshot_step, 'step')} and "
    age += words.duration(summary.snapshot_age_s)
    return f"snapshot of step {summary.snapshot_step:,} ({age} ago)"


def shortfalls(summary: Summary) -> list[tuple[str, str]]:
    """A label and a sentence for each way in which the run is less safe than was announced."""
    found = []
    if summary.checkpoint_failures:
        which = count(summary.checkpoint_failures, "checkpoint")
        which = f"{which} in a row" if summary.checkpoint_failures > 1 else "the last checkpoint"
        reason = summary.checkpoint_error or "no reason was logged"
        found.append(("failing", f"{which} could not be written: {reason}"))
    found += [("limited", text) for text in summary.protection_limits]
    found += [("not exact", each.describe()) for each in summary.mismatches[-_MOST_MISMATCHES:]]
    return [(label, words.one_line(text)) for label, text in found]
