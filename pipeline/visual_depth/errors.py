"""Defines the one error that users are meant to read, and a way to report all of a source's errors at once."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

MAX_SHOWN = 200


class InputError(ValueError):
    """An error in the input, which the user can fix. Commands print its message alone, with no traceback."""


def nearest(name: str, known: Iterable[str]) -> str:
    """Returns the known name that a misspelt one most likely meant."""
    return get_close_matches(name, known, n=1, cutoff=0)[0]


class Faults:
    """A context manager that gathers the errors of each `at` block, and raises them together when it ends."""

    def __init__(self) -> None:
        self._found: list[tuple[str, InputError]] = []

    def __enter__(self) -> "Faults":
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised or not self._found:
            return
        lines = [f"{where}: {error}" for where, error in sorted(self._found, key=_place)[:MAX_SHOWN]]
        if len(self._found) > MAX_SHOWN:
            lines.append(f"and {len(self._found) - MAX_SHOWN:,} more")
        heading = [f"{len(self._found):,} problems:"] if len(lines) > 1 else []
        raise InputError("\n  ".join(heading + lines))

    @contextmanager
    def at(self, where: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._found.append((where, error.with_traceback(None)))


def _place(fault: tuple[str, InputError]) -> tuple[str, int]:
    file, _, row = fault[0].partition(", row ")
    return file, int(number[0]) if (number := re.match(r"\d+", row)) else 0


def quoted(text: str) -> str:
    """Quotes a user's value for a message, on one short line."""
    return repr(text if len(text) <= 200 else f"{text[:80]}...")
