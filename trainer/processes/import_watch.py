"""Notes a cold rank's environment at its `import torch`, for the fork server to copy."""

import os
import sys

from ftsup.protocol.messages import TorchImported
from ftsup.trainer.runtime.agent import Agent

# Worth importing ahead of time, if the script uses them.
_HEAVY_MODULES = (
    "torch.distributed",
    "torch.nn.parallel",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch._inductor.compile_fx",
    "ftsup.trainer.runtime.job",
)
# What torch's later imports read, less what those imports set themselves.
_TORCH_PREFIXES = ("TORCH", "PYTORCH")


class ImportWatch:
    """A finder that finds nothing, and only sees `torch` go by."""

    def __init__(self) -> None:
        self._at_start = dict(os.environ)
        self._at_import: dict[str, str] | None = None
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            self._at_import = dict(os.environ)

    def report(self, agent: Agent) -> None:
        """Waits for the first progress, by when the script has imported what it needs."""
        agent.made_progress.wait()
        if self._at_import is None:
            return
        later = _changes(self._at_import, dict(os.environ))
        agent.link.send(
            TorchImported(
                _changes(self._at_start, self._at_import),
                {name: value for name, value in later.items() if name.startswith(_TORCH_PREFIXES)},
                [name for name in _HEAVY_MODULES if name in sys.modules],
            )
        )


def _changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}
