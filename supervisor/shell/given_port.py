"""The port in `--master-port`, for a program that ftsup cannot lead to a store on another."""

import socket
from contextlib import suppress

from ftsup.protocol.config import RunConfig
from ftsup.supervisor.shell.environment import LOOPBACK


class GivenPort:
    """Bound once for the whole run. Such a job has no standby, so one store serves it at a time."""

    def __init__(self, port: int) -> None:
        self._listener = socket.create_server((LOOPBACK, port), backlog=4096)
        self._listener.setblocking(False)

    @classmethod
    def of(cls, config: RunConfig) -> "GivenPort | None":
        port = config.torchrun.master_port
        if port is not None and config.no_python and config.cluster is None:
            # The user has been told if it is taken.
            with suppress(OSError):
                return cls(port)
        return None

    def lend(self) -> socket.socket:
        """For the next store, which must not hear from the last generation's ranks."""
        with suppress(OSError):
            while True:
                self._listener.accept()[0].close()
        return self._listener.dup()
