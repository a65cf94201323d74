"""Generates at every cut, with base and its controls."""

from collections.abc import Iterator
from typing import Any

from visual_depth.engine.strategies import Strategy
from visual_depth.engine.vlm import Output
from visual_depth.spec.variants import Cut
from visual_depth.stages.cases import Case
from visual_depth.stages.job import Job
from visual_depth.stages.question import Question
from visual_depth.stages.shard import Shard
from visual_depth.store.parquet import Row
from visual_depth.tasks.prompts import FORMS


def run(job: Job) -> None:
    Shard(job).write(_rows)


def _rows(shard: Shard, cases: list[Case]) -> Iterator[Row]:
    for form in FORMS[shard.settings["task"]]:
        question = Question(shard, cases[0], form)
        for output, base, keys in cuts_and_controls(question, question.greedy):
            yield question.row(output, base, **keys)


def cuts_and_controls(question: Question, strategy: Strategy) -> Iterator[tuple[Output, Output, dict[str, Any]]]:
    """Each output, with base's and with the keys that name it."""
    shard, vlm = question.shard, question.shard.vlm
    cuts = shard.settings["cuts"]
    (base,), *at_cuts = vlm.generate([question.prompt], [Cut(cut) for cut in (vlm.layers, *cuts)], [strategy])[0]
    yield base, base, {"control": "base", "cut": vlm.layers}
    for cut, (output,) in zip(cuts, at_cuts, strict=True):
        yield output, base, {"cut": cut}

    # Base runs again here, in a batch of another shape, which is all that the noise floor asks.
    controls = {"noise_floor": question.prompt, "no_image": question.showing([])}
    if (wrong := shard.cases.wrong_images(question.case)) is not None:
        controls["wrong_image"] = question.showing(wrong)
    outputs = vlm.generate(list(controls.values()), [Cut(vlm.layers)], [strategy])
    for control, ((output,),) in zip(controls, outputs, strict=True):
        yield output, base, {"control": control, "cut": vlm.layers}
