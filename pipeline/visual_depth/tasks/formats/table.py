"""A user's table of images and questions, VLMEvalKit's TSV files among them."""

import re
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice, takewhile
from pathlib import Path
from string import ascii_lowercase

from visual_depth.errors import InputError, nearest
from visual_depth.spec.entries import Dataset
from visual_depth.tasks import cells, posing
from visual_depth.tasks.faults import Faults
from visual_depth.tasks.image_refs import ImageRef, find_file, image_file
from visual_depth.tasks.options import answer_letter, checked_options, without_letters
from visual_depth.tasks.records import Listing, Part, Record, TableRow, good_records
from visual_depth.tasks.rows import IMAGE_COLUMNS, Table, open_table


def read(path: Path, dataset: Dataset) -> Listing:
    if path.is_dir():
        raise InputError(f"{path} is a folder; format 'table' takes a file, and 'folder' a folder of images")
    table = open_table(path)
    # A JSON row may leave out the keys that it does not use.
    rows = (row for _, row in table.rows() if isinstance(row, dict))
    if names := {name for row in islice(rows, None if "json" in path.suffix.lower() else 1) for name in row}:
        _check_columns(table.name, names)
    parser = _Parser(table)
    with Faults() as faults:
        records = good_records([table], parser.record, faults)
        task = posing.settled_task(dataset, posing.implied_task(records)) if records else "caption"
        for record in records:
            with faults.at(record.where):
                posing.check_record(record, task, dataset.prompt)
    training = Part([record for record in records if record.id in parser.training_ids], [path])
    evaluation = Part([record for record in records if record.id not in parser.training_ids], [path])
    return Listing(evaluation, lambda: training)


class _Parser:
    def __init__(self, table: Table) -> None:
        self.training_ids: set[str] = set()
        self._table = table
        self._images_by_index: dict[str, tuple[ImageRef, ...]] | None = None

    def record(self, row: TableRow) -> Record | None:
        if all(cell is None or cell == "" for cell in row.cells.values()):
            return None
        images = row.images(*_image_columns(row), named=lambda name: self._named(row, name))
        question = "\n".join(filter(None, (row.text("hint", "context"), row.text("question", "query"))))
        if not images and not question:
            raise InputError("it has neither an image nor a question")
        answers = cells.texts(cells.first_filled(row.cells, "answer", "answers", "label"))
        if choices := _choices(row):
            if len(answers) > 1:
                raise InputError(f"a question with options takes one answer, not {len(answers)}")
            # VLMEvalKit's answers are always letters, even where an option's text is a letter too.
            letters_only = {"index", "a"} <= row.cells.keys() and bool(re.fullmatch("[A-Z]", "".join(answers)))
            answers = answer_letter("".join(answers), choices, letters_only=letters_only)
        name = row.text("id", "index") or f"row-{row.position}"
        if row.text("split").lower() in ("train", "training"):
            self.training_ids.add(name)
        captions = cells.texts(cells.first_filled(row.cells, "caption", "captions"))
        subset = row.text("subset", "category", "sub_task", "subtask")
        return Record(name, row.where, images, question, choices, answers, captions, subset)

    def _named(self, row: TableRow, name: str) -> tuple[ImageRef, ...]:
        if path := find_file(row.folder, name):
            return (path,)
        if "index" in row.cells and (shared := self._embedded_at(name)):
            return shared
        return tuple(image_file(row.folder, part.strip()) for part in re.split(r"[;|\n]", name) if part.strip())

    def _embedded_at(self, index: str) -> tuple[ImageRef, ...]:
        """VLMEvalKit stores a repeated image once; the other rows give the `index` of the row that has it."""
        if self._images_by_index is None:
            self._images_by_index = {}
            for number, fields in self._table.rows():
                if isinstance(fields, dict):
                    row = TableRow(self._table, number, number, fields)
                    with suppress(InputError):  # reported when that row's turn comes
                        self._images_by_index[row.text("index")] = row.images("image", named=lambda _: ())
        return self._images_by_index.get(index, ())


def _check_columns(table: str, names: set[str]) -> None:
    if not any(re.fullmatch(rf"{IMAGE_COLUMNS}|image_?\d+", name) for name in names):
        raise InputError(f"{table} has no `image` column; the nearest is '{nearest('image', names)}'")
    # Other columns are ignored, so a misspelt one would quietly change the task or lose the truth.
    unknown = [name for name in names if name.isalpha() and name not in ("answers", "captions", "options")]
    for column in ("question", "choices", "answer", "caption", "split"):
        if column not in names and (close := get_close_matches(column, unknown, 1, 0.8)):
            raise InputError(f"{table}: the column '{close[0]}' looks like a misspelling of `{column}`")


def _image_columns(row: TableRow) -> list[str]:
    """`image` and `image_1`, `image_2`, ...; a column such as `path` counts only in their absence."""
    numbers = {name: match[1] for name in row.cells if (match := re.fullmatch(r"image(?:s|_?(\d+))?", name))}
    others = [name for name in row.cells if re.fullmatch(IMAGE_COLUMNS, name)]
    return sorted(numbers, key=lambda name: int(numbers[name] or 0)) or others[:1]


def _choices(row: TableRow) -> tuple[str, ...]:
    cell = cells.first_filled(row.cells, "choices", "options")
    if isinstance(cell, dict):  # {"A": "cat", "B": "dog"}
        cell = [cell[letter] for letter in sorted(cell)]
    if cell is None:
        lettered = (
            [column for column in (letter, f"option_{letter}", f"choice_{letter}") if column in row.cells]
            for letter in ascii_lowercase
        )
        options = [row.text(*columns) for columns in takewhile(bool, lettered)]
    else:
        options = [cells.text(item) for item in cells.items(cell)]
        if isinstance(cell, str) and len(options) == 1:
            separator = next((mark for mark in "|\n;" if mark in cell.strip()), "|")
            options = [option.strip() for option in options[0].split(separator)]
    while options and not options[-1]:
        options.pop()
    return checked_options(without_letters(options)) if options else ()
