"""Stopping when the cluster says so, with a status that asks to be run again."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

SIGNALS = (signal.SIGUSR2, signal.SIGTERM)


def stop(*_: object) -> NoReturn:
    os._exit(os.EX_TEMPFAIL)


def listen() -> None:
    """Stops at once: finished samples are saved as they come, and unfinished files are only drafts."""
    for number in SIGNALS:
        signal.signal(number, stop)


@contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """For work that has something to save first. Yields a function that says whether to stop."""
    received = []
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in SIGNALS}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
