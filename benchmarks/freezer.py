"""Stops and continues a whole process tree, and keeps a clock that stands still meanwhile."""

import math
import time
from contextlib import suppress

import psutil


class Freezer:
    def __init__(self) -> None:
        self._frozen: list[psutil.Process] = []
        self._pauses: list[tuple[float, float]] = []

    def freeze(self, *roots: int) -> None:
        """The launchers first, so that they never see their ranks stand still."""
        self._pauses.append((time.time(), math.inf))
        with suppress(psutil.NoSuchProcess):
            found = launchers = list(map(psutil.Process, roots))
            # Until none is new, since they may fork meanwhile.
            while found:
                for process in found:
                    with suppress(psutil.NoSuchProcess):
                        process.suspend()
                self._frozen += found
                below = (each for launcher in launchers for each in launcher.children(True))
                found = [each for each in below if each not in self._frozen]

    def thaw(self) -> None:
        if not self._frozen:
            return
        self._pauses[-1] = self._pauses[-1][0], time.time()
        while self._frozen:
            with suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()

    def awake(self, t: float) -> float:
        return t - sum(min(end, t) - start for start, end in self._pauses if start < t)
