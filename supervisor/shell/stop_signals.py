"""Turns the signals that ask a job to stop into requests on the loop."""

import signal
from collections.abc import Callable

from ftsup.protocol.launch import STOP_SIGNALS
from ftsup.supervisor.core.inputs import StopRequested
from ftsup.supervisor.shell.loop import Loop


class StopSignals:
    def __init__(self, loop: Loop, on_request: Callable[[StopRequested], object]) -> None:
        self._loop, self._on_request = loop, on_request
        self._interrupts = 0
        signal.set_wakeup_fd(loop.waker.fileno(), warn_on_full_buffer=False)
        # A handler rather than SIG_IGN, which ranks would inherit.
        signal.signal(signal.SIGHUP, lambda *_: None)
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)

    @property
    def is_urgent(self) -> bool:
        """Slurm sends SIGTERM twice, so only a second Ctrl-C means "at once"."""
        return self._interrupts > 1

    def _handle(self, number: int, frame: object) -> None:
        self._interrupts += number == signal.SIGINT
        now = number == signal.SIGINT and self.is_urgent
        request = StopRequested(signal.Signals(number).name, number, now)
        self._loop.post(lambda: self._on_request(request))
