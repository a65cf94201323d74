"""Keeps the survey of a large table, so that the workflow need not read through its images at each start."""

from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from visual_depth import data
from visual_depth.config.entries import Dataset
from visual_depth.data.sources import local_tables, survey
from visual_depth.data.survey import Survey
from visual_depth.files import atomic, cache_folder, digest_of, stamp

LARGE_BYTES = 10_000_000


def remembered_survey(dataset: Dataset, seed: int) -> Survey:
    tables = local_tables(dataset)
    if sum(table.stat().st_size for table in tables) < LARGE_BYTES:
        return survey(dataset, seed)
    # Other readers may understand the same table otherwise.
    readers = sorted(Path(data.__file__).parent.rglob("*.py"))
    key = digest_of([dataset.model_dump(), seed, *map(stamp, (*tables, *readers))])
    memo, stored = cache_folder() / f"survey-{key}.json", TypeAdapter(Survey)
    with suppress(OSError, ValueError):
        return stored.validate_json(memo.read_bytes())
    found = survey(dataset, seed)
    if found.self_contained:
        with suppress(OSError), atomic(memo) as draft:  # A read-only home only costs time.
            draft.write_bytes(stored.dump_json(found))
    return found
