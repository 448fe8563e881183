"""Notes a cold rank's environment at its `import torch`, for the fork server to copy."""

import os
import sys
import tempfile
import time
from importlib.machinery import PathFinder

from ftsup.protocol.messages import TorchImported
from ftsup.trainer.runtime.agent import Agent

# Worth importing ahead of time, if the script uses them.
_HEAVY_MODULES = (
    "torch.distributed",
    "torch.nn.parallel",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch.distributed.tensor",
    "torch.distributed.optim",
    "torch._inductor.compile_fx",
    "ftsup.trainer.runtime.job",
)
# What torch's later imports read.
_TORCH_PREFIXES = ("TORCH", "PYTORCH")
_COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"
# A script that runs no collective and no step is taken to be under way after this.
_UNSEEN_START_S = 15.0
# One that has imported nothing for so long is taken to have all that it needs.
_SETTLED_S = 2.0
_POLL_S = 0.1


class ImportWatch:
    """A finder that finds nothing, and only sees `torch` go by."""

    def __init__(self) -> None:
        self._at_start = dict(os.environ)
        self._path = list(sys.path)
        self._at_import: dict[str, str] | None = None
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            self._at_import = dict(os.environ)

    def report(self, agent: Agent) -> None:
        """Waits until the script has imported what it needs. With no report, starts stay cold."""
        agent.made_progress.wait(_UNSEEN_START_S)
        while "torch" not in sys.modules:
            time.sleep(_SETTLED_S)
        _wait_for_imports(agent)
        if self._at_import is None or self._has_another_torch():
            return
        later = _changes(self._at_import, dict(os.environ))
        if (later.get(_COMPILE_CACHE) or "").startswith(f"{tempfile.gettempdir()}/torchinductor_"):
            # That is torch's own default, which a fork server's imports set as well.
            del later[_COMPILE_CACHE]
        agent.link.send(
            TorchImported(
                _changes(self._at_start, self._at_import),
                {name: value for name, value in later.items() if name.startswith(_TORCH_PREFIXES)},
                [name for name in _HEAVY_MODULES if name in sys.modules],
            )
        )

    def _has_another_torch(self) -> bool:
        """A script can put one on `sys.path` that a fork server would not find."""
        usual, now = (PathFinder.find_spec("torch", path) for path in (self._path, sys.path))
        return (usual and usual.origin) != (now and now.origin)


def _wait_for_imports(agent: Agent) -> None:
    """The first collective comes too early: optimizers and compilers are imported after it."""
    modules, since = len(sys.modules), time.monotonic()
    while len(agent.step_starts) < 2 and time.monotonic() - since < _SETTLED_S:
        time.sleep(_POLL_S)
        if len(sys.modules) != modules:
            modules, since = len(sys.modules), time.monotonic()


def _changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}
