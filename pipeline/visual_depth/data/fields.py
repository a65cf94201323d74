"""Asks a document for the fields that a dataset names: for all of them as JSON, or for each in turn."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from visual_depth.config.entries import Dataset
from visual_depth.data import cells
from visual_depth.data.records import Record
from visual_depth.data.rows import as_json, column_name
from visual_depth.errors import Faults, InputError, nearest, quoted

VALUE_ALONE = "Answer with the value alone, as it is written in the document."


def with_fields(records: list[Record], dataset: Dataset, faults: Faults, unused: Collection[str] = ()) -> list[Record]:
    """Returns the records with only the dataset's fields in their truths. `unused` are a table's other columns."""
    if not dataset.fields:
        return records
    found, known = list[Record](), dict[str, str]()
    for record in records:
        with faults.at(record.where):
            labels = [_label(answer) for answer in record.answers]
            known |= {column_name(name): name for label in labels for name in label}
            found += _asked(record, labels, dataset)
    for field in dataset.fields:
        if column_name(field) not in known and (known or get_close_matches(column_name(field), unused)):
            others = [*known.values(), *unused]
            raise InputError(
                f"fields: no label has '{field}'; the nearest is '{nearest(field, others)}', of {', '.join(others)}"
            )
    return found


def _label(answer: str) -> dict[str, Any]:
    if not (label := cells.object_in(answer)) and answer != "{}":
        raise InputError(f"with `fields`, a truth is a JSON object, and not {quoted(answer)}")
    return label


def _asked(record: Record, labels: Sequence[dict[str, Any]], dataset: Dataset) -> Iterator[Record]:
    by_name = [{column_name(name): value for name, value in label.items()} for label in labels]
    truths = [{field: label.get(column_name(field)) for field in dataset.fields} for label in by_name]
    if not isinstance(dataset.fields, dict):
        yield replace(record, answers=tuple(map(as_json, truths)))
        return
    for field, question in dataset.fields.items():
        answers = tuple(filter(None, (_as_text(truth[field]) for truth in truths)))
        if answers or not truths:  # Nothing says what the reply should be for a field that a label leaves empty.
            name = f"{record.id}:{field}"
            yield replace(record, id=name, question=question, answers=answers, group=record.id, field=field)


def _as_text(value: Any) -> str:
    return (as_json(value) if value else "") if isinstance(value, list | dict) else cells.text(value)


def question_for(field: str) -> str:
    return f"What is the {field.replace('_', ' ')}?"


def prompt_for_json(fields: Sequence[str], truths: Sequence[str] = ()) -> str:
    """Returns a prompt that asks for these fields as JSON, in the shape that the truths have."""
    labels = [cells.object_in(truth) for truth in truths]
    shape = {field: _shape([label.get(field) for label in labels]) for field in fields}
    return (
        f"Read the document, and reply with only this JSON, filled in: {json.dumps(shape, ensure_ascii=False)}. "
        "Copy each value as it is written, and write null for one that is not there."
    )


def _shape(values: Sequence[Any]) -> Any:
    if any(isinstance(value, list) for value in values):
        return [_shape([item for value in values for item in (value if isinstance(value, list) else [value])])]
    objects = [value for value in values if isinstance(value, dict)]
    keys = dict.fromkeys(key for each in objects for key in each)
    return {key: _shape([each.get(key) for each in objects]) for key in keys} or "..."
