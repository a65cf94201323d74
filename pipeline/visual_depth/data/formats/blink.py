"""Reads BLINK's validation split, whose answers are public: `<Subtask>/val-*.parquet`."""

import re

from visual_depth.config.entries import Dataset
from visual_depth.data import cells
from visual_depth.data.draw import chosen_subsets, subset_key
from visual_depth.data.options import answer_letter, checked_options
from visual_depth.data.origins import Hub, Origin, split_tables
from visual_depth.data.records import Listing, Record, TableRow, read_part
from visual_depth.errors import InputError

SUBSETS = (
    *("Art_Style", "Counting", "Forensic_Detection", "Functional_Correspondence", "IQ_Test", "Jigsaw"),
    *("Multi-view_Reasoning", "Object_Localization", "Relative_Depth", "Relative_Reflectance"),
    *("Semantic_Correspondence", "Spatial_Relation", "Visual_Correspondence", "Visual_Similarity"),
)
OPTIONS_BEGIN = re.compile(r"Select (?:from|between|among) the following|^\(A\)", re.MULTILINE)


def read(origin: Origin, dataset: Dataset) -> Listing:
    if isinstance(origin, Hub):
        configs = chosen_subsets(dataset.subsets, SUBSETS)
        tables = [table for config in configs for table in split_tables(origin, "val", config)]
    else:
        tables = split_tables(origin, "val")
        # Where the folders have the wanted names, the other subtasks need not be read.
        wanted = set(map(subset_key, dataset.subsets or ()))
        folders = {table: subset_key(table.file.parent.name) for table in tables if table.file}
        if wanted and wanted <= set(folders.values()):
            tables = [table for table in tables if folders[table] in wanted]
    if not tables:
        raise InputError(f"{dataset.source} is not BLINK: it has no <Subtask>/val-*.parquet")
    return Listing(read_part(tables, _record))


def _record(row: TableRow) -> Record:
    choices = checked_options([cells.text(choice) for choice in cells.items(row.required("choices"))])
    # Only `prompt` explains the marks on the images; `question` is its last sentence or so.
    question = OPTIONS_BEGIN.split(row.text("prompt"))[0].strip() or row.text("question")
    return Record(
        cells.text(row.required("idx")),
        row.where,
        row.images("image_1", "image_2", "image_3", "image_4"),
        question,
        choices,
        answer_letter(row.text("answer"), choices, "letters"),
        subset=row.text("sub_task").replace(" ", "_"),
    )
