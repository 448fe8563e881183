"""One value, handed from the agent's thread to the script's."""

import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    def __init__(self) -> None:
        self._filled = threading.Event()
        self._values: list[T] = []

    def put(self, value: T) -> None:
        self._values.append(value)
        self._filled.set()

    def wait(self) -> T:
        self._filled.wait()
        return self._values[0]

    @property
    def filled(self) -> bool:
        return self._filled.is_set()
