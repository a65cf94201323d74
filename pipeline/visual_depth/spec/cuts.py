"""Cuts as users write them: `all`, layers, or shares of a model's depth."""

import math
import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator

from visual_depth.errors import InputError


def _parse_one(cut: Any) -> int | str:
    text = str(cut).replace(" ", "")
    if re.fullmatch(r"\d+", text):
        return int(text)
    if re.fullmatch(r"\d+(\.\d+)?%", text) and float(text[:-1]) <= 100:
        return text
    raise ValueError(f"{cut!r} is neither a layer (12) nor a share of depth from '0%' to '100%'")


def _parse(given: Any) -> str | list[int | str]:
    cuts = given if isinstance(given, list | tuple) else str(given).split(",")
    if [str(cut).strip().lower() for cut in cuts] == ["all"]:
        return "all"
    if not cuts:
        raise ValueError("name at least one cut, or `all`")
    return [_parse_one(cut) for cut in cuts]


Cuts = Annotated[str | list[int | str], BeforeValidator(_parse)]


def resolve_cuts(cuts: Cuts, layers: int) -> list[int]:
    """The distinct layers that `cuts` names, in order. Shares round half up."""
    if cuts == "all":
        return list(range(layers + 1))
    resolved = {
        cut if isinstance(cut, int) else math.floor(Fraction(cut[:-1]) * layers / 100 + Fraction(1, 2)) for cut in cuts
    }
    if max(resolved) > layers:
        raise InputError(f"cut {max(resolved)} is beyond the model's depth of {layers} layers")
    return sorted(resolved)


def substitution_pairs(layers: int, step: int) -> list[tuple[int, int]]:
    """Every (source, target) on a grid that always includes the last state."""
    states = sorted({*range(0, layers, step), layers})
    return [(source, target) for target in states for source in states if source < target]
