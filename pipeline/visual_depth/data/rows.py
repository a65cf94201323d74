"""Reads tables of any file type as streams of rows. Nothing is converted: "007" and "NA" stay text."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from visual_depth.data.workbooks import visible_sheets
from visual_depth.errors import InputError

SourceRow = dict[str, Any]
# Each row with its number. One that cannot be read comes as its error, so that the rest are still checked.
Rows = Iterator[tuple[int, SourceRow | InputError]]

IMAGE_COLUMNS = r"images?|img|image_?(?:path|file|name)s?|file_?name|file_?path|file|path|pdf|document"
HEADER_NAMES = re.compile(
    rf"{IMAGE_COLUMNS}|image_?\d+|id|index|question|choices|answers?|captions?|split|messages|request|body"
)
HEADER_SEARCH_LINES = 20
NO_HEADER = (
    "found no header row; it needs a column named `image`, or one that the config names as `columns: {image: ...}`"
)
# Few enough that a batch of embedded images stays small.
BATCH_ROWS = 16
# Lists of objects that are no rows: they belong to one row, or describe the file.
NOT_ROWS = ("messages", "conversations", "contents", "tools", "answers", "licenses", "categories")
OF_ONE_ROW = ("image", "question", "messages", "conversations", "contents", "request", "body", "attributes")
SPLITS = ("train", "val", "dev", "test")


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    file: Path | None
    rows: Callable[[], Rows]
    headers: Callable[[], list[str]] = list
    """A function that returns the headers as they are spelt, for Parquet and the Hub."""


def open_table(path: Path, headers: Collection[str] = ()) -> Table:
    """Opens a table by its suffix. `headers` are names that it is known to have, which help find its header row."""
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: a table's name ends in one of {', '.join(READERS)}")
    rows = partial(reader, path, set(map(column_name, headers)))
    return Table(str(path), path, rows, partial(_parquet_headers, path) if reader is _parquet else list)


def column_name(header: object) -> str:
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def numbered(objects: Iterable[Any]) -> Rows:
    return ((number, _as_row(fields)) for number, fields in enumerate(objects, 1))


def _as_row(fields: Any) -> SourceRow | InputError:
    if not isinstance(fields, dict):
        return InputError('expected an object, such as {"image": "cat.jpg"}')
    return {column_name(key): value for key, value in fields.items()}


def _known_names(cells: Iterable[str], headers: set[str]) -> int:
    return sum(name in headers or bool(HEADER_NAMES.fullmatch(name)) for name in map(column_name, cells))


def _find_header(path: Path, lines: Iterable[str], headers: set[str]) -> tuple[int, str]:
    """Returns the line and the delimiter that give the most known column names, since titles may come first."""
    best, most = (0, ","), 0
    for index, line in enumerate(islice(lines, HEADER_SEARCH_LINES)):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            if (known := _known_names((cell.strip().strip('"') for cell in line.split(delimiter)), headers)) > most:
                best, most = (index, delimiter), known
    if not most:
        raise InputError(f"{path}: {NO_HEADER}")
    return best


def _delimited(path: Path, headers: set[str]) -> Rows:
    csv.field_size_limit(2**31 - 1)  # a cell may hold an image in base64
    with open_text(path) as file:
        skipped, delimiter = _find_header(path, file, headers)
        file.seek(0)
        reader = csv.reader(islice(file, skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True)
        header: list[str] = []
        number = skipped
        while True:
            number += 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cause = f'its quotes do not pair up ({error}); inside a quoted cell, write " as ""'
                if not header:
                    raise InputError(f"{path}, row {number}: {cause}") from None
                yield number, InputError(cause)
                continue
            if not header:
                header = _distinct_names(path, cells)
            elif any(cell.strip() for cell in cells[len(header) :]):
                cause = f"{len(cells)} cells under {len(header)} columns; quote a cell that holds {delimiter!r}"
                yield number, InputError(cause)
            elif any(cell.strip() for cell in cells):
                yield number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _distinct_names(path: Path, cells: list[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}: more than one column is named '{repeated[0]}'")
    return names


def _workbook(path: Path, headers: set[str]) -> Rows:
    sheets = visible_sheets(path)
    known = {name: [_known_names(row, headers) for row in grid[:HEADER_SEARCH_LINES]] for name, grid in sheets.items()}
    if not (tables := [name for name in sheets if any(known[name])]):
        raise InputError(f"{path}: {NO_HEADER}")
    # A sheet that explains the columns names one in a row, where the table's header names them all.
    most = max(max(known[name]) for name in tables)
    name, *others = (name for name in tables if max(known[name]) >= min(most, 2))
    if others:
        raise InputError(f"{path}: the sheets '{name}' and '{others[0]}' both hold a table; hide or remove all but one")
    start = known[name].index(most)
    header = _distinct_names(path, sheets[name][start])
    for number, cells in enumerate(sheets[name][start + 1 :], start + 2):
        if any(cell.strip() for cell in cells):
            yield number, dict(zip(header, cells, strict=True))


class Number(str):
    """A number of JSON, as the text that was written."""

    __slots__ = ()


def parse_json(text: str) -> Any:
    """Parses JSON, keeping numbers as the text that was written: an answer of 1.50 is not 1.5."""
    return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=lambda _: None)


def with_numbers(value: Any) -> Any:
    """Returns a copy of parsed JSON whose numbers are numbers again."""
    if isinstance(value, dict):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return json.loads(value) if isinstance(value, Number) else value


def as_json(value: Any) -> str:
    return json.dumps(with_numbers(value), ensure_ascii=False, default=str)


def _json_lines(path: Path, headers: set[str]) -> Rows:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, _as_row(parse_json(line))
            except json.JSONDecodeError as error:
                yield number, InputError(f"not valid JSON: {error.msg} (column {error.colno})")


def _lines_or_list(path: Path, headers: set[str]) -> Rows:
    with open_text(path) as file:
        is_list = file.read(1024).lstrip().startswith("[")
    return (_json if is_list else _json_lines)(path, headers)


def _json(path: Path, headers: set[str]) -> Rows:
    with open_text(path) as file:
        try:
            return numbered(listed_rows(parse_json(file.read())))
        except json.JSONDecodeError as error:
            if error.msg == "Extra data" and "\n" not in error.doc[: error.pos].strip():
                return _json_lines(path, headers)
            raise InputError(f"{path} is not valid JSON: {error}") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Buffered reads go page by page, so memory stays flat even when the file is one row group.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _parquet(path: Path, headers: set[str]) -> Rows:
    with _open_parquet(path) as file:
        batches = file.iter_batches(BATCH_ROWS, use_threads=False)
        yield from numbered(row for batch in batches for row in batch.to_pylist())


def _parquet_headers(path: Path) -> list[str]:
    with _open_parquet(path) as file:
        return file.schema_arrow.names


READERS: dict[str, Callable[[Path, set[str]], Rows]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".txt": _delimited,
    ".jsonl": _lines_or_list,
    ".ndjson": _lines_or_list,
    ".json": _json,
    ".xlsx": _workbook,
    ".parquet": _parquet,
}


def listed_rows(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: rows for key, rows in document.items() if _holds_rows(rows) and key.lower() not in NOT_ROWS}
    if {"images", "annotations"} <= lists.keys():
        return _coco(lists["images"], lists["annotations"])
    if any(key.lower() in OF_ONE_ROW for key in document) or document.keys() >= {"model", "input"}:
        return [document]
    if len(lists) == 1 and not next(iter(lists)).lower().startswith(SPLITS):
        return next(iter(lists.values()))
    if lists and all(key.lower().startswith(SPLITS) for key in lists):
        return [{"split": key, **row} for key, rows in lists.items() for row in rows]
    if lists:
        raise InputError(f"it has rows under {' and '.join(map(repr, lists))}; keep one of these lists")
    if document and all(isinstance(row, dict) for row in document.values()):
        return [{"id": key, **row} for key, row in document.items()]
    return [document]


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _coco(images: list[dict[str, Any]], annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    captions = defaultdict(list)
    known = {str(image.get("id")) for image in images}
    for number, annotation in enumerate(annotations, 1):
        if "caption" not in annotation:
            raise InputError(f"annotation {number} has no `caption`; of COCO's files, only the captions are read")
        if (image_id := str(annotation.get("image_id"))) not in known:
            raise InputError(f"annotation {number} is of the image {image_id}, which `images` does not list")
        captions[image_id].append(annotation["caption"])
    return [{**image, "captions": captions[str(image.get("id"))]} for image in images]
