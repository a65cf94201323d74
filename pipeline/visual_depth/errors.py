"""The one error that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input, which the user can mend. Commands print its message alone, with no traceback."""


def nearest(name: str, known: Iterable[str]) -> str:
    """What a misspelt name most likely meant."""
    return get_close_matches(name, known, n=1, cutoff=0)[0]
