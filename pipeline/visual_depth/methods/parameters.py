"""Checks of the parameters that several methods have."""

from numbers import Integral, Real

from visual_depth.errors import InputError


def check_share(owner: object, share: float) -> None:
    if not _is_number(share) or not 0 <= share <= 1:
        raise InputError(f"{owner}: the share runs from 0 to 1")


def check_scale(owner: object, scale: float) -> None:
    if not _is_number(scale) or not 0 < scale <= 1:
        raise InputError(f"{owner}: the scale of each side is above 0 and at most 1")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_count(owner: object, name: str, count: int, least: int) -> None:
    if not _is_number(count) or not isinstance(count, Integral) or count < least:
        raise InputError(f"{owner}: `{name}` is a whole number that starts at {least}")
