"""Reading `events.jsonl`, whole or as it grows."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from ftsup.protocol.errors import UsageError
from ftsup.protocol.events import AnyEvent, Event
from ftsup.protocol.fold import RunState

_decode = msgspec.json.Decoder(AnyEvent).decode


class LogReader:
    """Each call of `read` yields the events that were added since the last one."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.skipped = 0

    def read(self) -> Iterator[Event]:
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from None
        with file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self.offset += len(line)
                try:
                    yield _decode(line)
                except msgspec.DecodeError:
                    self.skipped += 1


def fold_log(path: Path, keep_metrics: bool = True) -> RunState:
    run = RunState(keep_metrics)
    run.apply_all(LogReader(path).read())
    return run
