"""Reads a task of lmms-eval, from the Hub or from a local copy of the Hub's files."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from visual_depth.config.entries import Dataset
from visual_depth.data.benchmarks import Definition, benchmark_task, definition
from visual_depth.data.image_refs import ImageRef
from visual_depth.data.origins import Hub, Origin, split_tables
from visual_depth.data.records import Listing, Part, Record, TableRow, read_part
from visual_depth.data.rows import Table, column_name, open_table
from visual_depth.errors import InputError

Pictures = dict[str, tuple[ImageRef, ...]]


def read(origin: Origin, dataset: Dataset) -> Listing:
    task = definition(dataset.benchmark_name)
    pictures, files = _pictures_apart(origin, task)
    tables = _tables(origin, task.split, task.config.get("dataset_name"))
    headers = {table: [name for name in table.headers() if name != "image"] for table in tables}
    part = read_part(tables, lambda row: _record(task, row, headers[row.table], pictures))
    if task.name == "mme":
        for group, rows in Counter(record.group for record in part.records).items():
            if rows != 2:
                raise InputError(f"MME scores pairs of questions, but '{group}' has {rows}")
    return Listing(Part(part.records, part.files + files), completed=partial(_with_prompt, task.name))


def _tables(origin: Origin, split: str, config: str | None) -> list[Table]:
    if isinstance(origin, Hub):
        tables = split_tables(origin, split, config)
    elif origin.is_file():
        tables = [open_table(origin)] if origin.suffix == ".parquet" else []
    elif config and (origin / config).is_dir():
        tables = split_tables(origin / config, split)
    else:
        # Other folders hold other configs. MMStar's one file is named after the benchmark.
        own = (origin, origin / "data", origin / split)
        tables = [table for table in split_tables(origin, split) if table.file and table.file.parent in own]
        tables = tables or [open_table(path) for path in origin.glob("mmstar.parquet")]
    if not tables:
        where = origin.id if isinstance(origin, Hub) else origin
        raise InputError(f"{where} has no split '{split}'; a local copy has {config or 'data'}/{split}-*.parquet")
    return tables


def _pictures_apart(origin: Origin, task: Definition) -> tuple[Pictures, list[Path]]:
    if not task.traits.images:
        return {}, []
    config, key, _ = task.traits.images
    tables = _tables(origin, task.split, config)
    part = read_part(tables, lambda row: Record(str(row.required(key)), row.where, row.images("image")))
    return {record.id: record.images for record in part.records}, part.files


def _record(task: Definition, row: TableRow, headers: list[str], pictures: Pictures) -> Record:
    doc, traits = {name: row.cells[column_name(name)] for name in headers}, task.traits
    try:
        images = pictures.get(str(doc[traits.images[2]]), ()) if traits.images else row.images("image")
        group = traits.group(doc) if traits.group else ""
        stored = json.dumps(doc, ensure_ascii=False)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"it is not a row of '{task.name}': {type(error).__name__}: {error}") from None
    if len(images) != 1:
        raise InputError(f"it has {len(images)} pictures, where '{task.name}' takes one from its column `image`")
    # The id is the row's `doc_id` in lmms-eval's own logs.
    return Record(str(row.position - 1), row.where, images, subset=row.text(traits.subset), group=group, doc=stored)


def _with_prompt(name: str, record: Record) -> Record:
    task = benchmark_task(name)
    task.score(record.doc, "")  # A row that cannot be scored is found now, and not after the model has run.
    return replace(record, question=task.prompt(record.doc), answers=task.truth(record.doc))
