"""Stops and continues a whole process tree, and keeps a clock that stands still meanwhile."""

import math
import time
from contextlib import suppress

import psutil


class Freezer:
    def __init__(self) -> None:
        self._frozen: list[psutil.Process] = []
        self._pauses: list[tuple[float, float]] = []

    def freeze(self, root: int) -> None:
        """The launcher first, so that it never sees its ranks stand still."""
        self._pauses.append((time.time(), math.inf))
        with suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(root)
            found = [launcher]
            # Until none is new, since they may fork meanwhile.
            while found:
                for process in found:
                    with suppress(psutil.NoSuchProcess):
                        process.suspend()
                self._frozen += found
                found = [each for each in launcher.children(True) if each not in self._frozen]

    def thaw(self) -> None:
        if not self._frozen:
            return
        self._pauses[-1] = self._pauses[-1][0], time.time()
        while self._frozen:
            with suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()

    def awake(self, t: float) -> float:
        return t - sum(min(end, t) - start for start, end in self._pauses if start < t)
