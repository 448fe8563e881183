"""What the parts of the shell share."""

from collections.abc import Callable
from dataclasses import dataclass

from ftsup.protocol.config import RunConfig
from ftsup.protocol.events import Notice
from ftsup.protocol.rundir import RunDir
from ftsup.supervisor.core.inputs import Input
from ftsup.supervisor.host.memory import OwnedMemory
from ftsup.supervisor.shell.children import Children
from ftsup.supervisor.shell.journal import Journal
from ftsup.supervisor.shell.loop import Loop


@dataclass
class Context:
    run: RunDir
    config: RunConfig
    host: str
    loop: Loop
    journal: Journal
    children: Children
    memory: OwnedMemory
    feed: Callable[[Input], None]
    """Gives the core an input. For the loop's thread only."""

    def post(self, happened: Input) -> None:
        """Likewise, from any thread."""
        self.loop.post(lambda: self.feed(happened))

    def warn(self, text: str) -> None:
        """From any thread."""
        self.loop.post(lambda: self.journal.write(Notice(self.loop.now(), text, "warning")))
