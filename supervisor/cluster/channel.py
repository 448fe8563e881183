"""Messages that arrive once and in order, although ZeroMQ loses some when it reconnects."""

import time
from collections import deque
from collections.abc import Callable

from ftsup.supervisor.cluster import wire


class Channel:
    """One end. Beats carry the counts from which the other end sees what is missing."""

    def __init__(self, transmit: Callable[[bytes], object]) -> None:
        self._transmit = transmit
        self._sent = self._received = 0
        self._unconfirmed: deque[tuple[int, bytes]] = deque()

    def send(self, message: wire.Message) -> None:
        self._sent += 1
        data = wire.encode(message, self._sent)
        self._unconfirmed.append((self._sent, data))
        self._transmit(data)

    def beat(self, echo: float = 0.0) -> None:
        self._transmit(wire.encode(wire.Beat(self._sent, self._received, time.time(), echo)))

    def accepts(self, number: int, message: wire.Message) -> bool:
        """Whether it is the next numbered message."""
        if isinstance(message, wire.Beat | wire.Resend):
            while self._unconfirmed and self._unconfirmed[0][0] <= message.received:
                self._unconfirmed.popleft()
        if isinstance(message, wire.Beat) and message.sent > self._received:
            # A connection keeps its order, so what was sent before the beat is lost.
            self._transmit(wire.encode(wire.Resend(self._received)))
        elif isinstance(message, wire.Resend):
            for _, data in self._unconfirmed:
                self._transmit(data)
        if number != self._received + 1:
            return False
        self._received = number
        return True
