"""Finds the requests in OpenTelemetry's spans, whose attributes follow its conventions for generative AI."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from visual_depth.data import cells
from visual_depth.data.rows import Number, SourceRow

NESTING = ("resourcespans", "scopespans", "spans")
# The older convention has an attribute for each key of each message.
NUMBERED = re.compile(r"gen_ai\.prompt\.(\d+)\.(role|content|tool_call_id)")
REQUEST = "gen_ai.request."
RENAMED = {"choice.count": "n"}
OTHERS = {"gen_ai.system_instructions": "system", "gen_ai.tool.definitions": "tools"}


def rows_in(row: SourceRow) -> Iterator[SourceRow]:
    """Yields a row for each span that holds a request, or the row itself if it is no span and holds none."""
    own = {name.lower().replace("_", ""): cell for name, cell in row.items()}
    nested: list[Any] = next((own[name] for name in NESTING if isinstance(own.get(name), list)), [])
    if nested and all(isinstance(each, dict) and _is_a_trace(each) for each in nested):
        yield from (found for each in nested for found in rows_in(each))
        return
    attributes = _attributes(row.get("attributes") or row)
    if request := _request(attributes):
        said = cells.items(attributes.get("gen_ai.output.messages") or attributes.get("gen_ai.completion.0.content"))
        rest = {name: cell for name, cell in row.items() if name in ("id", "answer", "subset")}
        yield rest | {"request": request, "response": said}
    elif attributes.get("gen_ai.operation.name") in ("chat", "generate_content"):
        yield {"request": {"messages": None}}  # Its messages were not recorded, which the reader of logs reports.
    elif not _is_a_trace(row):
        yield row


def _is_a_trace(row: Mapping[str, Any]) -> bool:
    names = {name.lower().replace("_", "") for name in row}
    return bool(
        names & {"scopespans", "scope"}
        or names == {"spans"}
        or ("attributes" in names and names & {"spanid", "context"})
    )


def _attributes(given: Any) -> dict[str, Any]:
    """Returns a span's attributes as a mapping. The protocol lists them, each with its value under its type."""
    if isinstance(given, list):
        return {each["key"]: _value(each.get("value")) for each in given if isinstance(each, dict) and "key" in each}
    return given if isinstance(given, dict) else {}


def _value(typed: Any) -> Any:
    kind, value = next(iter(typed.items())) if isinstance(typed, dict) and typed else ("", typed)
    if kind in ("arrayValue", "kvlistValue"):
        values = value.get("values", [])
        return _attributes(values) if kind == "kvlistValue" else list(map(_value, values))
    return Number(value) if kind == "intValue" else value


def _request(attributes: Mapping[str, Any]) -> SourceRow | None:
    numbered: dict[int, SourceRow] = {}
    for name, value in attributes.items():
        if match := NUMBERED.fullmatch(name):
            parts = cells.items(value)
            is_parts = all(isinstance(part, dict) and "type" in part for part in parts)
            numbered.setdefault(int(match[1]), {})[match[2]] = parts if is_parts else value
    if not (messages := attributes.get("gen_ai.input.messages") or [numbered[index] for index in sorted(numbered)]):
        return None
    own = {name.removeprefix(REQUEST): value for name, value in attributes.items() if name.startswith(REQUEST)}
    request = {RENAMED.get(name, name): value for name, value in own.items()}
    request |= {field: cells.items(attributes[name]) for name, field in OTHERS.items() if attributes.get(name)}
    as_json = {"response_format": {"type": "json_object"}} if attributes.get("gen_ai.output.type") == "json" else {}
    return as_json | request | {"messages": cells.items(messages)}
