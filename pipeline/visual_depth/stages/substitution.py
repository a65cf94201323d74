"""Generates over the grid of substitutions, with its controls."""

from collections.abc import Iterator

from visual_depth.spec.cuts import substitution_pairs
from visual_depth.spec.variants import SUBSTITUTION_CONTROLS, Cut, Substitute
from visual_depth.stages.cases import Case
from visual_depth.stages.job import Job
from visual_depth.stages.question import Question
from visual_depth.stages.shard import Shard
from visual_depth.store.parquet import Row
from visual_depth.tasks.prompts import FORMS


def run(job: Job) -> None:
    Shard(job).write(_rows)


def _rows(shard: Shard, cases: list[Case]) -> Iterator[Row]:
    vlm, settings = shard.vlm, shard.settings
    question = Question(shard, cases[0], FORMS[settings["task"]][0])
    wrong = shard.cases.wrong_images(question.case) if settings["controls"] else None
    donor = None if wrong is None else vlm.encode_donor(question.prompt, question.case.images, wrong, *question.wording)
    grid = [
        Substitute(modality, source, target, control)
        for modality, controls in SUBSTITUTION_CONTROLS.items()
        for control in (None, *(controls if settings["controls"] else ()))
        if donor or control != "wrong_donor"
        for source, target in substitution_pairs(vlm.layers, settings["step"])
    ]
    (base,), *cells = vlm.generate([question.prompt], [Cut(vlm.layers), *grid], [question.greedy], donor)[0]
    yield question.row(base, base, control="base")
    for variant, (output,) in zip(grid, cells, strict=True):
        yield question.row(output, base, **vars(variant))
