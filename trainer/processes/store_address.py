"""Leads `init_process_group` to this generation's store, whatever address the script gives it.

torchrun serves one store on `--master-port`, so scripts name that port: in a `tcp://` address, or
by setting MASTER_PORT. Here a standby has a store beside the live ranks', so no one port will do.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MODULE = "torch.distributed.rendezvous"
_CONNECT = "_create_c10d_store"


class StoreAddress:
    """An import finder for a cold rank, which has yet to import torch."""

    def __init__(self) -> None:
        self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._world_size = int(os.environ["WORLD_SIZE"])

    def install(self) -> None:
        if (module := sys.modules.get(_MODULE)) is not None:
            self._redirect(module)
        else:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_redirect(module: ModuleType) -> None:
                execute(module)
                self._redirect(module)

            spec.loader.exec_module = execute_and_redirect  # type: ignore[method-assign]
        return spec

    def _redirect(self, module: ModuleType) -> None:
        if (connect := getattr(module, _CONNECT, None)) is None:
            return

        def connect_here(
            hostname: str, port: int, rank: int, world_size: int, *args: Any, **options: Any
        ) -> Any:
            # A script that serves its own store, or meets other processes, is left alone.
            wants_ours = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            if wants_ours and world_size == self._world_size:
                hostname, port = self._address
            return connect(hostname, port, rank, world_size, *args, **options)

        setattr(module, _CONNECT, connect_here)
