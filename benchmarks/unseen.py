"""Writes a table of images that a search has not seen, for `verify`: `python -m benchmarks.unseen CONFIG TABLE`.

They are the last that the search would come to, so it can go on for a long time before it reaches them.
"""

import sys
from pathlib import Path

import polars as pl

from visual_depth.commands.verify import IMAGES
from visual_depth.config.files import load_config
from visual_depth.core.schedules.search_state import LEDGERS, SearchState
from visual_depth.data.sources import read_samples


def unseen(path: Path) -> pl.DataFrame:
    """Returns the questions or the fields of those images, for a config with one search on one dataset."""
    config = load_config(path)
    (dataset,), (ledger,) = config.datasets, Path(config.results).glob(f"{LEDGERS}/*/*/*.parquet")
    state = SearchState.model_validate_json(pl.read_parquet(ledger)["json"].item())
    samples = list(read_samples(dataset.model_copy(update={"limit": None}), config.seed, "evaluation"))
    order = list(dict.fromkeys([*state.order, *(each.image_key for each in samples)]))
    if not (images := set(order[state.race.seen :][-IMAGES:])):
        raise SystemExit(f"The search of {path} has seen every image.")
    rows = pl.DataFrame(
        {"id": each.id, "image": each.images[0], "question": each.question, "answer": each.truth, "subset": each.subset}
        | {"field": each.field}
        for each in samples
        if each.image_key in images
    )
    if dataset.fields:
        return rows.with_columns(pl.col("answer").list.first()).pivot("field", index="image", values="answer")
    return rows.drop("field")


if __name__ == "__main__":
    unseen(Path(sys.argv[1])).write_parquet(sys.argv[2])
