"""The config's `methods`, as users write it: `auto`, names, or entries with parameters."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from visual_depth.spec.section import plain_key

AUTO = "auto"
# The key of an entry that, like `use`, is no parameter of its method.
DISTIL = "distil"


def _parse(given: Any) -> list[dict[str, Any]] | None:
    if given is False or given == []:
        return None
    if isinstance(given, str):
        given = given.split(",")
    return [_parse_one(entry) for entry in (given if isinstance(given, list) else [given])]


def _parse_one(given: Any) -> dict[str, Any]:
    entry = {"use": given} if isinstance(given, str) else given
    if not isinstance(entry, Mapping) or not isinstance(entry.get("use"), str):
        raise ValueError(
            f"{given!r} is neither `auto`, a method's name nor an entry such as {{use: FastV, share: 0.5}}"
        )
    entry = {**entry, "use": AUTO if plain_key(entry["use"]) == AUTO else entry["use"].strip()}
    if entry.get(DISTIL) is None:  # A key left empty means its default.
        entry.pop(DISTIL, None)
    elif not isinstance(entry[DISTIL], bool):
        raise ValueError(f"`{DISTIL}` is true or false, not {entry[DISTIL]!r}")
    if entry["use"] == AUTO and (others := entry.keys() - {"use", DISTIL}):
        raise ValueError(f"`auto` takes no parameter such as '{min(map(str, others))}'")
    return entry


MethodEntries = Annotated[
    list[dict[str, Any]] | None, BeforeValidator(_parse, json_schema_input_type=str | list[str | dict[str, Any]] | None)
]
