"""Maps rows that hold labels, as tools export them, to rows whose `answer` is the truth."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any
from urllib.parse import unquote

from visual_depth.data import cells
from visual_depth.data.rows import IMAGE_COLUMNS, SourceRow, as_json, column_name
from visual_depth.errors import InputError

# Under this key a row lists its columns that hold labels. No header is read as it, since it has a space.
LABELS = "label columns"
LABEL_STUDIO_COLUMNS = ("id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement")
LABEL_STUDIO_FILE = re.compile(r"/data/(?:local-files/\?d=(.*)|upload/(?:\d+/)?(.*))", re.DOTALL)
SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
# The keys under which Label Studio's controls keep a value, and under which they name a region's class.
VALUES, CLASSES = ("choices", "text", "number", "rating", "datetime"), ("rectanglelabels", "keypointlabels", "labels")


def donut(row: SourceRow) -> Iterator[SourceRow]:
    """Yields the row with `gt_parse` as its truth. Donut's `gt_parses` are several, or the answers to questions."""
    truth = cells.object_in(row.get("ground_truth")) or row
    rest = {name: cell for name, cell in row.items() if name not in ("gt_parse", "gt_parses")}
    if not (parses := [each for each in truth.get("gt_parses") or [cells.object_in(truth.get("gt_parse"))] if each]):
        yield row
    elif all(isinstance(each, dict) and "question" in each for each in parses):
        answers = defaultdict(list)
        for each in parses:
            answers[cells.text(each["question"])].append(each.get("answer"))
        yield from (rest | {"question": question, "ground_truth": own} for question, own in answers.items())
    else:
        yield rest | {"ground_truth": list(map(as_json, parses))}


def label_studio_task(row: SourceRow) -> Iterator[SourceRow]:
    """Yields a task of Label Studio's JSON export with a column for each item of its data, and for each control."""
    if not (isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)):
        yield row
        return
    try:
        done = [each for each in row["annotations"] if not each.get("was_cancelled")]
        # The one that was marked as the ground truth counts, or else the last.
        results = max(reversed(done), key=lambda each: bool(each.get("ground_truth")))["result"] if done else []
        controls = defaultdict(list)
        for result in (each for each in results if "from_name" in each):
            controls[column_name(result["from_name"])].append(result | result["value"])
    except (AttributeError, KeyError, TypeError):
        raise InputError("each of its `annotations` needs a `result`, whose items have a `value`") from None
    data = {column_name(name): cell for name, cell in row["data"].items()}
    labels = {name: _label(values) for name, values in controls.items()}
    yield {"id": row.get("id")} | data | labels | {LABELS: list(labels)}


def label_studio_row(row: SourceRow) -> Iterator[SourceRow]:
    """Yields a row of Label Studio's CSV or JSON-MIN export, whose other columns are its data and its controls."""
    if not row.keys() >= {"annotation_id", "annotator"}:
        yield row
        return
    others = (name for name in row if name not in LABEL_STUDIO_COLUMNS and not re.fullmatch(IMAGE_COLUMNS, name))
    labels = {name: row[name] for name in others if name and name not in ("question", "split", "subset")}
    for name, cell in labels.items():
        values = [cells.object_in(cell)] if cells.object_in(cell) else cells.items(cell)
        if values and all(isinstance(each, dict) for each in values):
            labels[name] = _label(values)
    yield row | labels | {LABELS: list(labels)}


def _label(values: list[SourceRow]) -> Any:
    """Returns what a control holds: its regions, in pixels, or else its one value, or its several as JSON."""
    if all("x" in value for value in values):
        return as_json(list(map(_region, values)))
    given = [each for value in values for each in cells.items(cells.first_filled(value, *VALUES)) if each is not None]
    if not given:
        raise InputError(f"only choices, texts, numbers, dates, boxes and points are read, not {', '.join(values[0])}")
    return given[0] if len(given) == 1 else as_json(given)


def _region(value: SourceRow) -> SourceRow:
    try:
        width, height, x, y = (float(value[name]) for name in ("original_width", "original_height", "x", "y"))
        corners = [x, y, *([x + float(value["width"]), y + float(value["height"])] if "height" in value else [])]
    except (KeyError, TypeError, ValueError):
        raise InputError("a region needs numbers as its `x`, `y`, `original_width` and `original_height`") from None
    pixels = [round(percent * side / 100) for percent, side in zip(corners, [width, height] * 2, strict=False)]
    named = cells.items(cells.first_filled(value, *CLASSES, "text") or [])
    return {"bbox_2d" if "height" in value else "point_2d": pixels} | ({"label": named[0]} if named else {})


def label_studio_paths(name: str) -> Iterator[str]:
    """Yields where a file may be that Label Studio names by its own address. It puts a hash before an upload's name."""
    if found := LABEL_STUDIO_FILE.fullmatch(name):
        file = (path := unquote(found[1] or found[2] or "")).rpartition("/")[2]
        for each in (file, *[file.partition("-")[2]] * bool(found[2])):
            yield from (path, each, f"images/{each}")


def field_columns(fields: Collection[str]) -> Callable[[SourceRow], Iterator[SourceRow]]:
    """Returns the mapping that gathers the columns of these fields into one truth."""
    names = {column_name(field): field for field in fields}

    def gathered(row: SourceRow) -> Iterator[SourceRow]:
        if given := {field: _value(row[name]) for name, field in names.items() if name in row}:
            row = {name: cell for name, cell in row.items() if name not in (*names, LABELS)}
        yield row | {"answer": as_json(given)} if any(value is not None for value in given.values()) else row

    return gathered


def _value(cell: Any) -> Any:
    """Returns a field's cell, which may hold a list or an object as JSON, or None if it is empty."""
    if not isinstance(cell, str | float):
        return cell
    if SPREADSHEET_ERROR.fullmatch(str(cell)):
        raise InputError(f"a field holds the spreadsheet's error {cell}; correct it, or leave the cell empty")
    if cell in ("nan", "NaN"):  # as pandas writes an empty cell
        return None
    return cells.object_in(cell) or (items if (items := cells.items(cell)) != [cell] else cells.text(cell) or None)
