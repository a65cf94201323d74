"""Tables of any file type, as streams of rows. Nothing is converted: "007" and "NA" stay text."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from visual_depth.errors import InputError

Row = dict[str, Any]
# Each row with its number. One that cannot be read comes as its error, so that the rest are still checked.
Rows = Iterator[tuple[int, Row | InputError]]

IMAGE_COLUMNS = r"images?|img|image_?(?:path|file|name)s?|file_?name|file_?path|file|path"
HEADER_NAMES = re.compile(rf"{IMAGE_COLUMNS}|image_?\d+|id|index|question|choices|answers?|captions?|split")
HEADER_SEARCH_LINES = 20
# Few enough that a batch of embedded images stays small.
BATCH_ROWS = 16


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    file: Path | None
    rows: Callable[[], Rows]


def open_table(path: Path) -> Table:
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{path}: a table's name ends in one of {', '.join(READERS)}")
    return Table(str(path), path, partial(reader, path))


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


def _as_row(fields: Any) -> Row | InputError:
    if not isinstance(fields, dict):
        return InputError('expected an object, such as {"image": "cat.jpg"}')
    return {column_name(key): value for key, value in fields.items()}


def _find_header(path: Path, lines: Iterable[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names: titles may come above it."""
    best, most = (0, ","), 0
    for index, line in enumerate(islice(lines, HEADER_SEARCH_LINES)):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            names = (column_name(cell.strip().strip('"')) for cell in line.split(delimiter))
            if (known := sum(bool(HEADER_NAMES.fullmatch(name)) for name in names)) > most:
                best, most = (index, delimiter), known
    if not most:
        raise InputError(f"{path}: found no header row; it needs a column named `image`")
    return best


def _delimited(path: Path) -> Rows:
    csv.field_size_limit(2**31 - 1)  # a cell may hold an image in base64
    with open_text(path) as file:
        skipped, delimiter = _find_header(path, file)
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


def parse_json(text: str) -> Any:
    """Numbers stay as they are written: an answer of 1.50 is not 1.5."""
    return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None)


def _json_lines(path: Path) -> Rows:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, _as_row(parse_json(line))
            except json.JSONDecodeError as error:
                yield number, InputError(f"not valid JSON: {error.msg} (column {error.colno})")


def _json_list(path: Path) -> Rows:
    with open_text(path) as file:
        try:
            objects = parse_json(file.read())
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is not valid JSON: {error}; name JSON Lines .jsonl") from None
    return numbered(objects if isinstance(objects, list) else [objects])


def _parquet(path: Path) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Buffered reads go page by page, so memory stays flat even when the file is one row group.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            batches = file.iter_batches(BATCH_ROWS, use_threads=False)
            yield from numbered(row for batch in batches for row in batch.to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


READERS: dict[str, Callable[[Path], Rows]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".txt": _delimited,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_list,
    ".parquet": _parquet,
}
