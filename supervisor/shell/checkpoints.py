"""Runs the writer, commits what it wrote, and finds the state from which to restore."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from ftsup.protocol.errors import FtsupError
from ftsup.protocol.events import CheckpointRemoved
from ftsup.protocol.launch import WriterRole
from ftsup.protocol.manifest import checkpoint_name, unfinished_name
from ftsup.protocol.snapshot import SLOTS, Snapshot
from ftsup.protocol.text import clip
from ftsup.supervisor.core import inputs
from ftsup.supervisor.core import instructions as do
from ftsup.supervisor.shell.context import Context
from ftsup.supervisor.shell.durability import Durability
from ftsup.supervisor.shell.forks import ForkServer
from ftsup.supervisor.shell.writer_process import WriterProcess
from ftsup.supervisor.store.catalog import scan
from ftsup.supervisor.store.commit import Store, remove

Result = inputs.Committed | inputs.WriteFailed | inputs.NothingToWrite


@dataclass
class Write:
    step: int
    folder: Path
    skipped_steps: tuple[int, ...]
    of_parts: bool
    """The ranks wrote the data, so a failure leaves it in place for another try."""
    began: float = field(default_factory=time.monotonic)
    process: WriterProcess | None = None


class Checkpoints:
    def __init__(
        self,
        context: Context,
        helpers: ForkServer,
        identity: dict[str, str],
        code: dict[str, str],
        durability: Durability,
        check_holder: Callable[[], None] = lambda: None,
    ) -> None:
        self._durability = durability
        self._context, self._helpers, self._pages = context, helpers, context.memory.pages
        keep = context.config.keep
        self._store = Store(
            context.run, keep, identity, code, self._removed, context.warn, check_holder
        )
        self._on_disk = context.loop.worker()
        self._steps = [checkpoint.step for checkpoint in scan(context.run)]
        self._had_checkpoints = bool(self._steps or context.journal.state.checkpoints)
        self._write: Write | None = None
        self.tear_next = False
        """An injected fault: the next writer dies half-way."""
        self._on_disk(self._remove_debris)

    def _remove_debris(self) -> None:
        with suppress(OSError):
            self._store.remove_debris()

    def _removed(self, step: int, reason: str) -> None:
        def record() -> None:
            with suppress(ValueError):
                self._steps.remove(step)
            self._context.journal.write(CheckpointRemoved(self._context.loop.now(), step, reason))

        self._context.loop.post(record)

    def reserve(self, step: int) -> None:
        if self._write is None:
            self._set_lease(step)

    def _set_lease(self, step: int | None) -> None:
        self._pages.set_lease(step)

    def _is_on_disk(self, step: int) -> bool:
        return step <= max(self._steps, default=-1)

    def write_snapshot(self, order: do.WriteSnapshot) -> None:
        snapshot = self._lease(order.step)
        if snapshot is None or self._is_on_disk(snapshot.step):
            self._pages.set_lease(None)
            self._context.feed(inputs.NothingToWrite())
            return
        folder = self._folder(snapshot.generation, snapshot.step)
        role = WriterRole(
            str(folder), snapshot.step, len(snapshot.slots), self._context.memory.handle
        )
        self._start_writer(role, order.skipped_steps)

    def _lease(self, step: int | None) -> Snapshot | None:
        if step is not None and self._pages.lease() == step and (kept := self._pages.find(step)):
            return kept
        while good := self._pages.good_snapshots():
            self._pages.set_lease(good[-1].step)
            # Ranks leave the newest alone. If it still is the newest, they will see the lease.
            if self._pages.good_snapshots()[-1:] == good[-1:]:
                return good[-1]
        return None

    def join_parts(self, order: do.JoinParts) -> None:
        folder = self._folder(order.generation, order.step)
        self._start_writer(
            WriterRole(str(folder), order.step, order.world_size, None), order.skipped_steps
        )

    def discard_parts(self, order: do.DiscardParts) -> None:
        self._discard(self._folder(order.generation, order.step))

    def _discard(self, folder: Path) -> None:
        def work() -> None:
            with suppress(OSError):
                remove(folder)

        self._on_disk(work)

    def _folder(self, generation: int, step: int) -> Path:
        return self._context.run.checkpoints / unfinished_name(step, generation)

    def _start_writer(self, role: WriterRole, skipped_steps: tuple[int, ...]) -> None:
        self._write = Write(role.step, Path(role.folder), skipped_steps, role.memory is None)
        self._run_writer(self._write, role)

    def _run_writer(self, write: Write, role: WriterRole) -> None:
        def ended(problem: str | None) -> None:
            if problem is None:
                self._on_disk(lambda: self._commit(write))
            else:
                self._on_disk(lambda: self._fail(write, problem))

        role.die_half_way, self.tear_next = self.tear_next, False
        write.process = WriterProcess(self._context, self._helpers, role, ended)

    def _commit(self, write: Write) -> None:
        try:
            manifest = self._store.commit(write.folder, write.step, write.skipped_steps)
        except (OSError, FtsupError, msgspec.DecodeError) as error:
            self._fail(write, str(error))
            return
        size = sum(record.bytes for record in manifest.files.values())
        write_s = round(time.monotonic() - write.began, 4)
        self._store.prune(write.step, self._durability.spared())
        result = inputs.Committed(write.step, size, write_s, manifest.state_digest)
        self._context.loop.post(lambda: self._finish(write, result))

    def _fail(self, write: Write, problem: str) -> None:
        if not write.of_parts:
            with suppress(OSError):
                remove(write.folder)
        result = inputs.WriteFailed(write.step, clip(problem, 500))
        self._context.loop.post(lambda: self._finish(write, result))

    def _finish(self, write: Write, result: Result) -> None:
        if isinstance(result, inputs.Committed):
            self._steps.append(result.step)
            self._had_checkpoints = True
        if self._write is write:
            self._write = None
            self._set_lease(None)
            self._context.feed(result)

    def abort(self) -> None:
        """Give up on the write at once, even if the writer or the disk is beyond reach."""
        if (write := self._write) is not None:
            if write.process is not None:
                write.process.abort()
            self._finish(write, inputs.WriteFailed(write.step, "the write was given up"))

    def tick(self) -> None:
        if self._write is not None and self._write.process is not None:
            self._write.process.tick()

    def find_restore_point(self, order: do.FindRestorePoint) -> None:
        good = [each for each in self._pages.good_snapshots() if self._may_load(order, each.step)]
        self._drop_snapshots_but(good[-1] if good else None)
        self._settle_on(order, inputs.RestorePoint("memory", good[-1].step, ()) if good else None)

    def _may_load(self, order: do.FindRestorePoint, snapshot_step: int) -> bool:
        def allowed(step: int) -> bool:
            return order.at_most is None or step <= order.at_most

        on_disk = max(filter(allowed, self._steps), default=-1)
        return order.from_memory and allowed(snapshot_step) and snapshot_step >= on_disk

    def _settle_on(self, order: do.FindRestorePoint, snapshot: inputs.RestorePoint | None) -> None:
        if snapshot is not None and order.at_most is None:
            self._found(snapshot)
        else:
            self._on_disk(lambda: self._look_on_disk(order, snapshot))

    def _drop_snapshots_but(self, kept: Snapshot | None) -> None:
        """Unfinished and abandoned ones could otherwise be mistaken for the new generation's."""
        leased = self._write.step if self._write else None
        for rank in range(self._pages.ranks):
            for slot in range(SLOTS):
                header = self._pages.header(rank, slot)
                is_kept = kept is not None and (slot, header) in kept.slots[rank : rank + 1]
                if header is not None and not is_kept and header.step != leased:
                    self._pages.set_header(rank, slot, None)

    def _look_on_disk(
        self, order: do.FindRestorePoint, snapshot: inputs.RestorePoint | None
    ) -> None:
        context = self._context
        try:
            if snapshot is not None:
                self._store.retire_after(snapshot.step)
                point = snapshot
            elif manifest := self._store.choose(order.at_most, self._had_checkpoints):
                name = checkpoint_name(manifest.step)
                point = inputs.RestorePoint("disk", manifest.step, (), name, manifest.state_digest)
            else:
                point = inputs.RestorePoint("start", 0, ())
        except (OSError, FtsupError) as error:
            context.post(inputs.NoRestorePoint(str(error)))
        else:
            context.loop.post(lambda: self._found(point))

    def _found(self, point: inputs.RestorePoint) -> None:
        self._context.feed(replace(point, checkpoints=tuple(sorted(self._steps))))
