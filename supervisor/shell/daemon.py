"""The supervisor itself: joins the core to the shell, and runs them until the run ends."""

import json
import os
import signal
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from ftsup.protocol import events as ev
from ftsup.protocol import messages as msg
from ftsup.protocol.errors import EXIT_FAILED
from ftsup.protocol.launch import STOP_SIGNALS
from ftsup.protocol.rundir import Holder, RunDir, process_start, replace_file
from ftsup.supervisor.core import inputs
from ftsup.supervisor.core import instructions as do
from ftsup.supervisor.core.machine import Machine
from ftsup.supervisor.core.setup import Setup
from ftsup.supervisor.exporters import Exporters
from ftsup.supervisor.host.gpu_health import GpuHealth
from ftsup.supervisor.host.memory import OwnedMemory
from ftsup.supervisor.host.storage import space_warning
from ftsup.supervisor.shell.checkpoints import Checkpoints
from ftsup.supervisor.shell.children import Children
from ftsup.supervisor.shell.context import Context
from ftsup.supervisor.shell.durability import Durability
from ftsup.supervisor.shell.generations import Generations
from ftsup.supervisor.shell.hooks import Hooks
from ftsup.supervisor.shell.injector import Injector
from ftsup.supervisor.shell.journal import Journal
from ftsup.supervisor.shell.log_cache import LogCache
from ftsup.supervisor.shell.loop import Loop
from ftsup.supervisor.shell.requests import Requests
from ftsup.supervisor.shell.sockets import Sockets
from ftsup.supervisor.source import SourceWatch, mentions_api
from ftsup.supervisor.startup import Startup, opening_event, past_of, read_history, spare_devices
from ftsup.supervisor.store.catalog import scan

TICK_S = 0.1
# A tick this late means that the supervisor itself was not running.
_PAUSE_S = 0.15
_TICKS_PER_CHORE = 20
_LAST_SWEEP_S = 5.0


class Supervisor:
    def __init__(self, startup: Startup) -> None:
        self._startup, config = startup, startup.config
        run = self._run = RunDir(Path(startup.run_dir))
        history, host = read_history(run), socket.gethostname()
        devices = tuple(range(config.nproc_per_node))
        spares, past = spare_devices(startup), past_of(run, history, startup.succession)
        setup = Setup(config, host, devices, spares, past, mentions_api(config))
        self._machine = Machine(setup)
        self._inputs: deque[inputs.Input] = deque()
        self._handling = False
        self._exit_code: int | None = None
        self._interrupts = 0
        self._loop = Loop(not_before=history.timeline.end)
        self._catch_signals()
        self._journal = Journal(run.events, history)
        self._sockets = sockets = Sockets(config.nproc_per_node)
        self._children = Children(sockets.folder, run.supervisor_log)
        memory = OwnedMemory(config.nproc_per_node)
        context = self._context = Context(
            run, config, host, self._loop, self._journal, self._children, memory, self._feed
        )
        generations = Generations(context, sockets, startup.gpus, setup.mentions_api)
        self._generations = generations
        durability = self._durability = Durability(context, startup.succession is not None)
        self._checkpoints = Checkpoints(
            context, generations.helpers, startup.identity, startup.code, durability
        )
        self._injector = Injector(context, sockets, generations, self._checkpoints)
        self._requests = Requests(context, sockets, self._machine, self._injector, durability)
        self._hooks = Hooks(context)
        self._health = GpuHealth(startup.gpus)
        self._exporters = Exporters(config, run)
        self._source = SourceWatch(config)
        self._log_cache = LogCache(run, self._children)
        self._beside = self._loop.worker()

    def run(self) -> int:
        """Returns the exit code."""
        try:
            self._open()
            self._serve()
        except BaseException as error:
            reason = f"the supervisor failed ({type(error).__name__}: {error}); resume the run"
            self._journal.write(ev.RunEnded(self._loop.now(), "failed", EXIT_FAILED, reason))
            raise
        finally:
            self._close()
        assert self._exit_code is not None
        return self._exit_code

    def _open(self) -> None:
        loop, journal, sockets = self._loop, self._journal, self._sockets
        host, pid = self._context.host, os.getpid()
        holder = Holder(host, pid, process_start(pid) or 0.0, sockets.control_endpoint)
        replace_file(self._run.holder_file, msgspec.json.encode(holder))
        journal.write(opening_event(self._startup, host, loop.now()))
        for text in self._startup.notices:
            journal.write(ev.Notice(loop.now(), text))
        journal.listeners.append(self._hooks.on_event)
        self._exporters.start()
        loop.watch(sockets.ranks, self._woken_by_ranks)
        loop.watch(sockets.control, self._requests.serve)
        self._beside(self._children.warm_up)
        self._feed(inputs.Begin())

    def _serve(self) -> None:
        ticks, due = 0, time.monotonic()
        while self._exit_code is None or (self._lingers and self._interrupts < 2):
            self._loop.turn(due - time.monotonic())
            if self._exit_code is not None:
                # The end hook has only been posted so far.
                self._loop.turn(0.0)
            if (late_s := time.monotonic() - due) < 0:
                continue
            if late_s > _PAUSE_S:
                self._feed(inputs.Paused(late_s))
            due, ticks = time.monotonic() + TICK_S, ticks + 1
            self._tick(chores=ticks % _TICKS_PER_CHORE == 0)

    @property
    def _lingers(self) -> bool:
        return self._hooks.running or self._durability.delays_the_end

    def _tick(self, chores: bool) -> None:
        self._reap()
        self._feed(inputs.Tick())
        self._journal.flush()
        self._hooks.tick()
        self._checkpoints.tick()
        for server in self._generations.servers:
            server.tick()
        if chores:
            self._generations.forget_old_memory_kills()
            self._beside(self._look_at_source)
            self._log_cache.tick()

    def _look_at_source(self) -> None:
        if changed := self._source.changes():
            self._context.post(inputs.SourceChanged(", ".join(changed[:5])))

    def _close(self) -> None:
        self._children.close(_LAST_SWEEP_S)
        self._generations.logs.close()
        self._journal.close()
        self._log_cache.close()
        self._exporters.close()
        self._sockets.close()
        with suppress(OSError):
            self._run.holder_file.unlink()
        os.close(self._startup.lock_fd)

    def _catch_signals(self) -> None:
        def stop(number: int, frame: object) -> None:
            # Slurm sends SIGTERM twice, so only a second Ctrl-C means "at once".
            self._interrupts += number == signal.SIGINT
            now = number == signal.SIGINT and self._interrupts > 1
            request = inputs.StopRequested(signal.Signals(number).name, number, now)
            self._loop.post(lambda: self._feed(request))

        signal.set_wakeup_fd(self._loop.waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: self._loop.post(self._reap))
        # A handler rather than SIG_IGN, which ranks would inherit.
        signal.signal(signal.SIGHUP, lambda *_: None)
        for number in STOP_SIGNALS:
            signal.signal(number, stop)

    def _reap(self) -> None:
        ended = self._children.reap()
        # What a process said comes before the news of its end.
        self._hear_ranks()
        if ended:
            for server in self._generations.servers:
                server.drain()
        for pid, code in ended:
            self._children.note_exit(pid, code)

    def _woken_by_ranks(self) -> None:
        self._hear_ranks()
        if self._sockets.heard_only_routine and (live := self._machine.live):
            self._loop.rest(self._sockets.ranks, live.patience_s)

    def _hear_ranks(self) -> None:
        for heard in self._sockets.from_ranks():
            if isinstance(heard.message, msg.FaultDue):
                self._injector.on_due(heard.generation, heard.message)
                continue
            if isinstance(heard.message, msg.Hello):
                self._generations.note_agent(heard.generation, heard.rank, heard.message.pid)
            self._feed(heard)

    def _feed(self, happened: inputs.Input) -> None:
        """Inputs that arise while instructions are being carried out wait their turn."""
        self._inputs.append(happened)
        if self._handling:
            return
        self._handling = True
        while self._inputs:
            for instruction in self._machine.handle(self._inputs.popleft(), self._loop.now()):
                self._carry_out(instruction)
        self._handling = False

    def _carry_out(self, order: do.Instruction) -> None:
        generations, checkpoints = self._generations, self._checkpoints
        match order:
            case do.Log(event=ev.RunEnded() as ending):
                if ending.state == "finished":
                    self._mention_unfired_faults()
                self._durability.end(ending)
            case do.Log():
                self._journal.write(order.event)
            case do.Probe():
                generations.probe(order.generation)
            case do.Send():
                if isinstance(order.command, msg.Restore):
                    self._injector.arm(order.generation)
                self._sockets.to_ranks(order.generation, order.rank, order.command)
            case do.Spawn():
                generations.spawn(order)
            case do.Signal():
                generations.signal(order)
            case do.Kill():
                live = self._machine.live
                generations.kill(order.generation, bool(live and live.condemned))
            case do.ReadStacks():
                generations.read_stacks(order)
            case do.PrepareForks():
                generations.prepare_forks(order.imported)
            case do.CheckDevices():
                self._loop.in_thread(lambda: self._context.post(self._health.check()))
            case do.MeasureMemory():
                self._measure(order.snapshot_bytes)
            case do.FindRestorePoint():
                checkpoints.find_restore_point(order)
            case do.Reserve():
                checkpoints.reserve(order.step)
            case do.WriteSnapshot():
                checkpoints.write_snapshot(order)
            case do.JoinParts():
                checkpoints.join_parts(order)
            case do.DiscardParts():
                checkpoints.discard_parts(order)
            case do.AbortWrite():
                checkpoints.abort()
            case do.AnswerSave():
                self._requests.answer_save(order)
            case do.Exit():
                self._exit_code = order.code

    def _measure(self, state_bytes: int) -> None:
        context = self._context
        with suppress(OSError):
            present, keep = len(scan(self._run)), context.config.keep
            if warning := space_warning(self._run.checkpoints, state_bytes, keep, present):
                context.warn(warning)
        self._feed(inputs.MemoryMeasured(context.memory.problem_with(state_bytes)))

    def _mention_unfired_faults(self) -> None:
        if unfired := ", ".join(map(str, self._injector.unfired)):
            text = f"--fault {unfired} never fired: no rank reported reaching that step"
            self._journal.write(ev.Notice(self._loop.now(), text, "warning"))


def main() -> None:
    """The daemon that `ftsup start` leaves behind."""
    startup = msgspec.convert(json.load(sys.stdin), Startup)
    os.set_inheritable(startup.lock_fd, False)
    sys.exit(Supervisor(startup).run())
