"""Whom the evidence blames. "Unknown" is allowed; a wrong rank is not."""

import pytest

from ftsup.protocol.messages import Evidence, Operation
from ftsup.supervisor.core.diagnosis import Examination, diagnose
from ftsup.supervisor.core.generation import Generation
from ftsup.supervisor.core.stragglers import find_late_rank

STACK = """Thread 0x1 (most recent call first):
  File "/env/lib/python3.11/site-packages/ftsup/trainer/runtime/link.py", line 1 in receive

Thread 0x2 (most recent call first):
  File "/env/lib/python3.11/queue.py", line 171 in get
  File "/env/lib/python3.11/site-packages/torch/utils/data/dataloader.py", line 9 in __next__
  File "/home/someone/data.py", line 88 in load_batch
  File "/home/someone/train.py", line 5 in <module>
"""


def at(sequence, name="all_reduce", group="0", done=False):
    return [Operation(group, sequence, name, done, None, 0.0)]


WAITS, BEHIND, SILENT = at(418), at(417, done=True), None


def verdict(*ranks, stopped=()):
    evidence = {rank: Evidence(0, ops) for rank, ops in enumerate(ranks) if ops is not None}
    generation = Generation(0, tuple(range(len(ranks))), "off")
    stacks = dict.fromkeys(range(len(ranks)), STACK)
    return diagnose(Examination(generation, evidence, list(stopped), stacks), "no progress", 0.0)


def test_the_sentence():
    assert verdict(WAITS, WAITS, BEHIND, WAITS).evidence == (
        "no progress: ranks 0, 1 and 3 wait in all_reduce #418; "
        "rank 2 never entered it and is in load_batch, data.py:88"
    )


@pytest.mark.parametrize(
    ("ranks", "culprit"),
    [
        ([BEHIND, WAITS, WAITS], 0),
        ([WAITS, SILENT, WAITS], 1),
        # A rank that waits on its GPU can hold the GIL, so silence does not outweigh counters.
        ([SILENT, WAITS, BEHIND], 2),
        ([SILENT, SILENT, WAITS], None),
        ([BEHIND, BEHIND, WAITS], None),
        ([BEHIND, BEHIND, BEHIND], None),
        ([WAITS, WAITS, WAITS], None),
        ([SILENT, BEHIND, BEHIND], None),
        # The host runs ahead of the GPU, so the culprit has work outstanding too.
        ([at(418) + at(419), at(417), at(418) + at(419)], 1),
        ([at(418, "barrier"), at(418, "barrier"), WAITS], 2),
        ([at(418, "barrier"), WAITS], None),
        # Rank 0 waits for rank 1, which waits in another group for rank 2.
        ([WAITS, BEHIND + at(9, group="1"), BEHIND + at(8, group="1", done=True)], 2),
    ],
)
def test_who_is_blamed(ranks, culprit):
    assert verdict(*ranks).rank == culprit


def test_a_stopped_rank_outweighs_all_else():
    assert verdict(WAITS, BEHIND, SILENT, stopped=[2]).rank == 2


def arrivals(delay_of):
    def operations(rank):
        times = [step + delay_of(rank, step) for step in range(12)]
        return [Operation("0", step, "all_reduce", True, step, t) for step, t in enumerate(times)]

    return {rank: Evidence(0, operations(rank)) for rank in range(4)}


def test_a_straggler_is_late_in_every_step():
    rank, late_s = find_late_rank(arrivals(lambda rank, step: 0.4 * (rank == 3)), step_s=1.0)
    assert (rank, late_s) == (3, pytest.approx(0.4))
    assert find_late_rank(arrivals(lambda rank, step: 0.4 * (rank == step % 4)), 1.0) is None
    assert find_late_rank(arrivals(lambda rank, step: 0.05 * (rank == 3)), 1.0) is None
