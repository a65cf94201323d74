"""Maps the rows of any known layout to rows that each hold one plain question.

A layout is a function from a row to the rows that it stands for. It yields a row that it does not know as it is.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from visual_depth.config.entries import Dataset
from visual_depth.data import cells, chats, label_layouts, logs, spans
from visual_depth.data.columns import image_columns, possible_headers
from visual_depth.data.rows import Rows, SourceRow, Table, column_name
from visual_depth.errors import InputError

# The Cauldron's names for the two halves of a pair, and ours.
PAIR_HEADERS = {"user": "question", "assistant": "answer"}
QUOTED_LIST = re.compile(r"""\s*\[\s*['"{]""")


Layout = Callable[[SourceRow], Iterable[SourceRow]]


def layouts_of(dataset: Dataset) -> list[Layout]:
    """Returns the layouts in the order in which a row goes through them."""
    questions, answers = possible_headers("question", dataset), possible_headers("answer", dataset)
    return [
        spans.rows_in,
        label_layouts.label_studio_task,
        label_layouts.label_studio_row,
        label_layouts.donut,
        label_layouts.field_columns(dataset.fields),
        lambda row: [logs.unfolded(row, dataset.drop_fields) or chats.unfolded(row, questions, answers)],
        lambda row: [row] if chats.LOGGED in row else _one_by_one(row, questions, answers, dataset),
    ]


def mapped(row: SourceRow, layouts: Sequence[Layout]) -> list[SourceRow]:
    rows = [row]
    for layout in layouts:
        rows = [new for each in rows for new in layout(each)]
    return rows


def unfolded(table: Table, dataset: Dataset) -> Table:
    """Returns the table with one question in each row. Rows that come from the same row all keep its number."""
    layouts = layouts_of(dataset)

    def rows() -> Rows:
        for number, row in table.rows():
            try:
                yield from ((number, each) for each in ([row] if isinstance(row, InputError) else mapped(row, layouts)))
            except InputError as error:
                yield number, error

    return replace(table, rows=rows)


def _one_by_one(
    row: SourceRow, questions: Sequence[str], answers: Sequence[str], dataset: Dataset
) -> Iterator[SourceRow]:
    column = next((name for name in questions if row.get(name)), "")
    for name in [column] if column else row:
        if (pairs := _listed(row[name])) and all(_is_pair(pair, questions, answers) for pair in pairs):
            rest = {header: cell for header, cell in row.items() if header != name}
            for pair in pairs:
                yield rest | {PAIR_HEADERS.get(key, column_name(key)): cell for key, cell in pair.items()}
            return
    if not (asked := _listed(row.get(column))):
        yield row
    elif len(asked) == 1:
        yield row | {column: asked[0]}
    else:
        paired = _paired(row, column, answers, dataset)
        yield from (row | {name: items[index] for name, items in paired.items()} for index in range(len(asked)))


def _listed(cell: Any) -> list[Any]:
    """Returns a cell's items, or [] if it is no list. A string counts only if it lists quoted texts or objects."""
    items = cells.items(cell) if isinstance(cell, list) or (isinstance(cell, str) and QUOTED_LIST.match(cell)) else []
    return [] if items == [cell] else items


def _is_pair(item: Any, questions: Sequence[str], answers: Sequence[str]) -> bool:
    keys = set(map(column_name, item)) if isinstance(item, dict) else set()
    return "question" in keys or keys >= PAIR_HEADERS.keys() or bool(keys & {*questions} and keys & {*answers})


def _paired(row: SourceRow, column: str, answers: Sequence[str], dataset: Dataset) -> dict[str, list[Any]]:
    """Returns the cells that have an item for each question."""
    count, options = len(cells.items(row[column])), possible_headers("choices", dataset)
    images = possible_headers("image", dataset) or image_columns(row)
    paired = {}
    for name, cell in row.items():
        items = cells.items(cell)
        if name in answers and cell and len(items) != count:
            raise InputError(f"`{column}` lists {count} questions, but `{name}` lists {len(items)}; give each one item")
        if name in images and len(items) == count:
            raise InputError(
                f"its {count} questions could each be on one of its {count} images, or on all; give each its own row"
            )
        if len(items) == count and name not in images and (name not in options or isinstance(items[0], list | dict)):
            paired[name] = items
    return paired
