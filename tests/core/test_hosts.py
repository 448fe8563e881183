"""The core's verdicts on hosts, on a clock of the test's own."""

import pytest

from ftsup.protocol import events as ev
from ftsup.protocol import messages as msg
from ftsup.supervisor.core import inputs
from ftsup.supervisor.core import instructions as do
from tests.core.rig import Rig

PEER_FAILED = msg.Failed("peer", "Connection closed by peer", "", 0.0)


class Hosts(Rig):
    """One rank on each host. Those in `beating` send their heartbeats."""

    def __init__(self, least, most, there, **settings):
        self.beating, self._there = set(), there
        cluster = {"min_hosts": least, "max_hosts": most, "join_timeout": "60s"}
        super().__init__(1, expected_hosts=most, cluster=cluster, hang_timeout="auto", **settings)
        self.enter_loop()
        self.train(5)

    def begin(self):
        super().begin()
        for host in range(self._there):
            self.join(host)

    def join(self, host):
        self.beating.add(host)
        self.feed(inputs.HostJoined(host, f"node{host}", 1000 + host))

    def feed(self, happened):
        if isinstance(happened, inputs.Tick):
            for host in self.beating:
                super().feed(inputs.HostHeard(host))
        super().feed(happened)

    def come_up(self):
        self.ranks = range(len(self.orders(do.Spawn)[-1].devices))
        super().come_up()

    @property
    def lineup(self):
        return [place.host for place in self.logged(ev.GenerationStarted)[-1].ranks]


def test_a_silent_host_is_named_and_no_rank_is_blamed_meanwhile():
    job = Hosts(3, 3, there=4, max_restarts=0)
    job.beating.remove(1)
    began = job.now
    job.idle(60)
    (incident,) = job.incidents
    assert (incident.kind, incident.host, incident.action) == ("lost_host", "node1", "restart")
    assert job.now - began == pytest.approx(10, abs=0.6)
    assert [order.host for order in job.orders(do.Dismiss)] == [1]
    job.restart()
    assert job.lineup == ["node0", "node3", "node2"]


def test_a_host_that_is_heard_again_in_time_costs_nothing():
    job = Hosts(2, 2, there=2)
    job.beating.remove(1)
    job.idle(9)
    job.beating.add(1)
    # TCP needs a moment to get going again, on the ranks' connections too.
    job.idle(0.8)
    job.train(3)
    job.idle(0.5)
    assert not job.incidents and not job.orders(do.Kill)


def test_once_the_ranks_have_failed_the_verdict_comes_sooner():
    job = Hosts(1, 2, there=2)
    job.beating.remove(1)
    began = job.now
    job.say(PEER_FAILED, ranks=[0])
    job.idle(60)
    assert [each.kind for each in job.incidents] == ["lost_host"]
    assert job.now - began < 2.3


def test_a_pause_of_the_coordinator_loses_no_host():
    job = Hosts(2, 2, there=2)
    job.beating.clear()
    job.now += 100
    job.feed(inputs.Paused(100))
    job.idle(0.2)
    assert not job.logged(ev.HostLeft)


def test_a_lost_spare_is_no_incident():
    job = Hosts(2, 2, there=3)
    job.beating.remove(2)
    for _ in range(120):
        job.train(1)
        job.feed(inputs.Tick())
    assert [each.host for each in job.logged(ev.HostLeft)] == ["node2"]
    assert not job.incidents


def test_the_standby_without_an_overdue_host_is_started_before_the_verdict():
    job = Hosts(2, 2, there=3, standby="warm")
    job.beating.remove(1)
    job.idle(5)
    assert [order.devices for order in job.orders(do.Spawn)] == [(0, 1), (0, 1), (0, 2)]
    job.idle(60)
    job.feed(inputs.GenerationGone(0))
    assert job.machine.live.generation.number == 2


def test_below_the_least_number_it_saves_waits_and_stops():
    job = Hosts(2, 2, there=2)
    job.beating.remove(1)
    job.idle(60)
    job.feed(inputs.GenerationGone(0))
    assert len(job.orders(do.WriteSnapshot)) == 1
    job.feed(inputs.Committed(5, 1, 0.1, "digest"))
    job.idle(59)
    assert not job.logged(ev.ShutdownStarted)
    job.idle(2)
    job.feed(inputs.NothingToWrite())
    (ended,) = job.logged(ev.RunEnded)
    assert (ended.state, ended.exit_code, ended.step) == ("stopped", 75, 5)
    assert ended.reason.startswith("the job needs 2 hosts and has 1")


def test_the_job_grows_only_just_after_a_snapshot():
    job = Hosts(1, 2, there=2)
    job.beating.remove(1)
    job.idle(60)
    job.restart()
    job.enter_loop()
    job.train(1)
    job.now += 0.01
    job.join(2)
    job.idle(0.3)
    job.now += 0.1
    job.say(msg.StepDone(job.step, 0.1, outcome="none"))
    job.step += 1
    assert len(job.incidents) == 1
    job.train(1)
    assert job.incidents[-1].kind == "resize"
    job.restart()
    assert job.lineup == ["node0", "node2"]


@pytest.mark.parametrize("there, stops", [(2, True), (3, False)])
def test_a_signal_to_one_host_stops_the_job_only_if_it_is_needed(there, stops):
    job = Hosts(2, 2, there=there)
    job.feed(inputs.HostSignalled(1, inputs.StopRequested("SIGTERM")))
    for _ in range(25):
        job.train(1)
        job.feed(inputs.Tick())
    asked = any(isinstance(order.command, msg.StopSoon) for order in job.orders(do.Send))
    assert asked == stops
    assert [order.exit_code for order in job.orders(do.Dismiss)] == ([] if stops else [75])


def test_a_signal_to_every_host_costs_none_of_them():
    job = Hosts(2, 2, there=3)
    job.feed(inputs.HostSignalled(1, inputs.StopRequested("SIGUSR1")))
    job.idle(0.5)
    job.feed(inputs.StopRequested("SIGUSR1"))
    for _ in range(50):
        job.train(1)
        job.feed(inputs.Tick())
    assert not job.logged(ev.HostLeft)


def test_a_host_with_a_broken_gpu_gives_way_to_a_spare():
    job = Hosts(2, 2, there=3, device="cuda")
    job.feed(inputs.RankExited(0, 1, -9))
    job.feed(inputs.DevicesChecked({1: "it has fallen off the bus"}))
    job.restart()
    assert job.lineup == ["node0", "node2"]
    assert [(order.host, order.exit_code) for order in job.orders(do.Dismiss)] == [(1, 1)]
    assert [(each.kind, each.host) for each in job.incidents] == [("crash", "node1")]


def test_a_host_that_keeps_failing_becomes_the_spare():
    job = Hosts(2, 2, there=3)
    for expected in ("node1", "node1", "node2"):
        job.feed(inputs.RankExited(job.generation, 1, -11))
        job.restart()
        job.enter_loop()
        job.train(1)
        assert job.lineup == ["node0", expected]
    assert not job.orders(do.Dismiss)


def test_a_host_whose_ranks_are_done_is_not_missed():
    job = Hosts(2, 2, there=2)
    job.say(msg.LoopEnded(job.step, finished=True))
    job.feed(inputs.RankExited(0, 1, 0))
    job.beating.remove(1)
    job.idle(20)
    assert job.logged(ev.HostLeft) and not job.incidents
