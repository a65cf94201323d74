"""Reads M3CoT, as on the Hub or as `<split>.jsonl` beside an image folder. Its topics are the subsets."""

from functools import partial

from visual_depth.config.entries import Dataset
from visual_depth.data import cells
from visual_depth.data.image_refs import ImageRef, find_file, image_file
from visual_depth.data.options import answer_letter, checked_options
from visual_depth.data.origins import Hub, Origin, split_tables
from visual_depth.data.records import Listing, Part, Record, TableRow, read_part
from visual_depth.data.rows import open_table
from visual_depth.errors import InputError

SUBSETS = (
    *("language-science", "natural-science", "social-science"),
    *("physical-commonsense", "social-commonsense", "temporal-commonsense"),
    *("algebra", "geometry", "theory"),
)


def read(origin: Origin, dataset: Dataset) -> Listing:
    if not isinstance(origin, Hub) and origin.is_file():
        return Listing(read_part([open_table(origin)], _record))
    evaluation = _part(origin, "test")
    if not evaluation.records:
        raise InputError(f"{dataset.source} is not M3CoT: no question in test.jsonl or data/test-*.parquet")
    return Listing(evaluation, partial(_part, origin, "train"))


def _part(origin: Origin, split: str) -> Part:
    tables = split_tables(origin, split)
    if not tables and not isinstance(origin, Hub):
        file = find_file(origin, f"{split}.jsonl") or find_file(origin, f"data/{split}.jsonl")
        tables = [open_table(file)] if file else []
    return read_part(tables, _record)


def _record(row: TableRow) -> Record:
    name = cells.text(row.required("id"))
    # A blank option keeps its letter: a published row is not the user's to fix.
    choices = checked_options([cells.text(choice) or "-" for choice in cells.items(row.required("choices"))])
    return Record(
        name,
        row.where,
        _images(row, name),
        "\n".join(filter(None, (row.text("context"), row.text("question")))),
        choices,
        answer_letter(row.text("answer"), choices, "letters"),
        subset=row.text("topic"),
    )


def _images(row: TableRow, name: str) -> tuple[ImageRef, ...]:
    if "image" in row.cells:
        # A path may start above the file, as "data/images/..." does.
        above = row.folder.parent
        return row.images(
            "image",
            named=lambda path: [image_file(above if path.startswith(f"{row.folder.name}/") else row.folder, path)],
        )
    return (image_file(row.folder, f"images/{name}.png"),) if row.text("image_id") else ()
