"""Scores JSON replies field by field."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

# Each plain value of a JSON object or array, by the keys and places that lead to it.
Fields = dict[tuple[str | int, ...], object]
# A number in quotes counts as the number. With a leading zero it is a code, and stays text.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")
_FENCED = re.compile(r"```[A-Za-z]*\s*(.*?)(?:```|\Z)", re.DOTALL)


def fields_of(text: str) -> Fields | None:
    """Returns the fields of the JSON object or array in the text or its first code fence, or None if there is none."""
    for candidate in (text, *_FENCED.findall(text)[:1]):
        try:
            parsed = json.loads(candidate, parse_float=Decimal, parse_int=Decimal)
            return dict(_leaves(parsed, ())) if isinstance(parsed, dict | list) else None
        except (ValueError, ArithmeticError, RecursionError):
            continue
    return None


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], object]]:
    if value and isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(each, (*path, key))
    elif isinstance(value, str):
        yield path, Decimal(value) if _NUMBER.fullmatch(value) else " ".join(value.casefold().split())
    else:  # Python would take true for 1.
        yield path, value if isinstance(value, Decimal) else (json.dumps(value),)


def json_fields(text: str, reference: Fields) -> float:
    """Returns the share of equal fields, among those that either side has. A text that does not parse scores 0."""
    given = fields_of(text) or {}
    return sum(given.get(path) == value for path, value in reference.items()) / len(given.keys() | reference.keys())
