"""What a supervisor hands to the display in its own process.

It does not pass through the run directory, so the terminal goes on when the disk is full. Adding
never waits, and what a stuck display leaves behind is bounded.
"""

from collections import deque
from collections.abc import Iterator

import msgspec

from ftsup.protocol import events as ev

_MOST_EVENTS = 100_000
_ROUTINE = (ev.Step, ev.RanksSampled, ev.MetricsLogged)
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(ev.AnyEvent).decode


class Feed:
    def __init__(self) -> None:
        self._events: deque[bytes] = deque()

    def add_event(self, event: ev.Event) -> None:
        if len(self._events) < _MOST_EVENTS or not isinstance(event, _ROUTINE):
            # As the log has it, so that the display says what a later reader would.
            self._events.append(_encode(event))

    def events(self) -> Iterator[ev.Event]:
        while self._events:
            yield _decode(self._events.popleft())
