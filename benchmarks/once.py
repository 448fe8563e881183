"""Runs a workload that does its own timing to its end, under torchrun or ftsup."""

import subprocess
import sys
from collections.abc import Sequence

from benchmarks.launchers import environment

_LIMIT_S = 1800


def run_once(launcher: Sequence[str], workload: str, *arguments: object) -> None:
    """`launcher` is a module and its options."""
    command = [sys.executable, "-m", *launcher, "-m", f"benchmarks.workloads.{workload}"]
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        # torchrun sets this only where there are several ranks.
        env=environment() | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=_LIMIT_S)
        finally:
            # Killing torchrun would orphan its ranks.
            process.terminate()
    if process.returncode != 0:
        sys.exit(f"{workload} failed under {launcher[0]}:\n{output[-4000:]}")
