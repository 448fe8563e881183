"""For work that must go on after an error of the supervisor's own."""

import traceback
from collections.abc import Callable
from contextlib import suppress


def guarded(work: Callable[[], object]) -> None:
    """What has failed once may fail again, and must not keep the rest from being done."""
    with suppress(Exception):
        work()


def print_traceback(error: BaseException) -> None:
    with suppress(OSError):
        traceback.print_exception(error)
