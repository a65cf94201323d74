"""Reads ChartQA, as on the Hub or as released: `<split>/<split>_{human,augmented}.json` beside `png/`."""

from functools import partial

from visual_depth.config.entries import Dataset
from visual_depth.data import cells
from visual_depth.data.image_refs import ImageRef, image_file
from visual_depth.data.origins import Hub, Origin, split_tables
from visual_depth.data.records import Listing, Part, Record, TableRow, read_part
from visual_depth.data.rows import open_table
from visual_depth.errors import InputError

SUBSETS = ("human", "augmented")
# ChartQA has no prompt of its own. These are the rules under which the figures of SmolVLM and Idefics were measured.
# They come first, since a small model that reads them after the question answers in a sentence.
TEMPLATE = """\
Answer the question below in as few words as possible, by these rules:
- Copy a label from the chart whole, as it is written there.
- Reply to a yes-or-no question with Yes or No.
- Write numbers as digits, with no units and no percent sign.
- Write a ratio as a decimal, such as 0.25.
- Write several items as a list, such as [1, 2].
- Do not end with a full stop.
Question: {question}"""


def read(origin: Origin, dataset: Dataset) -> Listing:
    evaluation = _part(origin, "test")
    if not evaluation.records:
        raise InputError(
            f"{dataset.source} is not ChartQA: no question in test/test_human.json, "
            "test/test_augmented.json or data/test-*.parquet"
        )
    return Listing(evaluation, partial(_part, origin, "train"))


def _part(origin: Origin, split: str) -> Part:
    if (tables := split_tables(origin, split)) or isinstance(origin, Hub):
        return read_part(tables, partial(_from_hub, split))
    # The official download unpacks into a folder named "ChartQA Dataset".
    folder = next((path / split for path in (origin, origin / "ChartQA Dataset") if (path / split).is_dir()), origin)
    files = [folder / f"{split}_{subset}.json" for subset in SUBSETS]
    return read_part((open_table(path) for path in files if path.is_file()), partial(_from_release, split))


def _from_hub(split: str, row: TableRow) -> Record:
    subset = "human" if row.text("human_or_machine") in ("0", "human") else "augmented"
    row.required("image")
    return _record(f"{split}-{row.position}", row, row.images("image"), subset)


def _from_release(split: str, row: TableRow) -> Record:
    subset = row.table.name.removesuffix(".json").rpartition("_")[2]
    image = image_file(row.folder / "png", cells.text(row.required("imgname")))
    return _record(f"{split}-{subset}-{row.number}", row, (image,), subset)


def _record(name: str, row: TableRow, images: tuple[ImageRef, ...], subset: str) -> Record:
    question = cells.text(row.required("query"))
    # A label such as "['2013', '2016']" is one answer, as written.
    label = row.cells.get("label")
    answers = cells.texts(label if isinstance(label, list) else [label])
    return Record(name, row.where, images, question, answers=answers, subset=subset)
