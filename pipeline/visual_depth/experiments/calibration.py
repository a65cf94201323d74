"""ShortV's ranking of the layers: the image tokens of training samples are frozen in one layer at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow.parquet as pq

from visual_depth.experiments.cases import Case
from visual_depth.experiments.question import Asked, Outline, Question
from visual_depth.methods.cuts import Cut
from visual_depth.methods.shortv import ShortV, ranked_layers
from visual_depth.names import BASE
from visual_depth.requests import Greedy
from visual_depth.spec.jobs import Generating


def requests(case: Case, settings: Generating, model: Outline) -> Iterator[Asked]:
    if case.sample.images:
        question = Question.in_each_form(case, settings)[0]
        yield question.ask(Cut(model.layers), {"control": BASE}, strategy=Greedy(1))
        for layer in range(1, model.layers + 1):
            yield question.ask(ShortV(1, (layer,)), {"target": layer}, strategy=Greedy(1))


def layer_order(shards: Sequence[Path]) -> tuple[int, ...]:
    """Empty if there are no shards."""
    tables = [pq.read_table(path, columns=["target", "first_token_kl"]).drop_null() for path in shards]
    return ranked_layers(tuple(row.values()) for table in tables for row in table.to_pylist()) if shards else ()
