"""`ftsup inject`: asks for the fault, then shows the recovery."""

import time

from ftsup.cli.common import print_json
from ftsup.cli.follower import Follower
from ftsup.protocol import control
from ftsup.protocol.config import MAX_RANKS
from ftsup.protocol.faults import FAULT_KINDS, check_fault
from ftsup.protocol.fold import Incident
from ftsup.protocol.rundir import find_run
from ftsup.protocol.summary import summarize_incident

_POLL_S = 0.05
_PATIENCE_S = 60.0


def inject_and_watch(kind: str, rank: int, name: str | None, wait: bool, as_json: bool) -> None:
    if kind not in FAULT_KINDS:
        check_fault(kind, rank, MAX_RANKS)
    run = find_run(name, to_change=True)
    follower = Follower(run, quiet=as_json)
    state = follower.state
    check_fault(kind, rank, state.world_size)
    earlier = len(state.incidents)
    control.ask(run, control.Inject(kind=kind, rank=rank), control.Accepted)
    incident: Incident | None = None
    # A torn write shows only at the next checkpoint, and is no incident.
    if wait and kind != "torn":
        deadline = time.monotonic() + _PATIENCE_S
        while run.is_live() and not is_settled(incident) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            follower.catch_up()
            incident = next((each for each in state.incidents[earlier:] if each.injected), None)
        follower.catch_up()
        if run.is_live() and not is_settled(incident):
            follower.say("it is not over yet; follow it with `ftsup status` or `ftsup tui`")
    else:
        follower.say(f"injected on rank {rank}: {FAULT_KINDS[kind]}")
    if as_json:
        found = summarize_incident(state, incident) if incident else None
        print_json({"kind": kind, "rank": rank, "incident": found})


def is_settled(incident: Incident | None) -> bool:
    if incident is None:
        return False
    return incident.recovered_t is not None or incident.opened.action == "warn"
