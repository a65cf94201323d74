"""Scores JSON replies by an F1 over their filled fields."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from visual_depth.scoring.values import Order, same_value

Json = dict[str, Any] | list[Any]
_FENCED = re.compile(r"```[A-Za-z]*\s*(.*?)(?:```|\Z)", re.DOTALL)
DEEPEST, LONGEST_NUMBER = 64, 40


def fields_of(text: str) -> Json | None:
    """Returns the JSON object or array in the text or its first code fence, without its empty fields, or None."""
    for candidate in (text, *_FENCED.findall(text)[:1]):
        try:
            parsed = json.loads(candidate, parse_float=Decimal, parse_int=Decimal)
            return _filled(parsed, DEEPEST) if isinstance(parsed, dict | list) else None
        except (ValueError, ArithmeticError, RecursionError):
            continue
    return None


def _filled(value: Any, depth: int) -> Any:
    if not depth:
        raise RecursionError
    if isinstance(value, dict):
        fields = ((key, _filled(each, depth - 1)) for key, each in value.items())
        return {key: each for key, each in fields if each not in (None, "", [], {})}
    if isinstance(value, list):
        return [each for each in (_filled(each, depth - 1) for each in value) if each not in (None, "", [], {})]
    return " ".join(value.split()) if isinstance(value, str) else value


def json_fields(text: str, reference: Json, order: Order | None = None, regions: tuple[float, int] = (0, 0)) -> float:
    """Returns the F1 of the reply's filled fields. A text that does not parse scores 0.

    `regions` adds boxes that were taken out of both: their overlap in all, and how many the two had together.
    """
    if (given := fields_of(text)) is None:
        return 0.0
    fields = count_of(given) + count_of(reference) + regions[1]
    return 2 * (_matches(given, reference, order) + regions[0]) / fields if fields else 1.0


def field_score(given: Any, wanted: Any, order: Order | None) -> float:
    """Returns the F1 of one filled field, which may hold a list or an object."""
    return 2 * _matches(given, wanted, order) / (count_of(given) + count_of(wanted))


def best_pairing(scores: Sequence[Sequence[float]]) -> float:
    """Returns the largest sum of scores that takes at most one from each row and each column."""
    if len(scores) <= 1 or len(scores[0]) <= 1:
        return max((each for row in scores for each in row), default=0)
    from scipy.optimize import linear_sum_assignment  # It takes half a second, which most replies need not wait for.

    return sum(scores[row][column] for row, column in zip(*linear_sum_assignment(scores, maximize=True), strict=True))


def count_of(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(count_of, value.values() if isinstance(value, dict) else value))
    return 1


def _matches(given: Any, wanted: Any, order: Order | None) -> float:
    """Returns how many of the wanted fields are given, with the items of lists aligned so as to make that the most."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        if wanted.keys() == {"name", "arguments"} and given.get("name") != wanted["name"]:
            return 0  # The right arguments are of no use to another tool.
        return sum(_matches(given[key], each, order) for key, each in wanted.items() if key in given)
    if isinstance(given, list) and isinstance(wanted, list):
        # The place of a number tells what it is, as in the corners of a box.
        if all(isinstance(each, Decimal) for each in wanted) and len(given) == len(wanted):
            return sum(_matches(*pair, order) for pair in zip(given, wanted, strict=True))
        return best_pairing([[_matches(each, other, order) for other in wanted] for each in given])
    if isinstance(given, dict | list) or isinstance(wanted, dict | list):
        return 0
    said, meant = _as_text(given), _as_text(wanted)
    return int(said.casefold() == meant.casefold() or same_value(said, meant, order))


def _as_text(value: Any) -> str:
    return format(value, "f") if isinstance(value, Decimal) and abs(value.adjusted()) < LONGEST_NUMBER else str(value)
