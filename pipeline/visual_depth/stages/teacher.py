"""Generates base's replies to the training samples, which every cut's adapter learns from."""

from collections.abc import Iterator

from visual_depth.spec.variants import Cut
from visual_depth.stages.cases import Case
from visual_depth.stages.job import Job
from visual_depth.stages.question import Question
from visual_depth.stages.shard import SAMPLES_AT_ONCE, Shard
from visual_depth.store.parquet import Row
from visual_depth.tasks.prompts import written_form


def run(job: Job) -> None:
    Shard(job).write(_rows, SAMPLES_AT_ONCE)


def _rows(shard: Shard, cases: list[Case]) -> Iterator[Row]:
    questions = [Question(shard, case, written_form(shard.settings["task"])) for case in cases]
    prompts = [question.prompt for question in questions]
    outputs = shard.vlm.generate(prompts, [Cut(shard.vlm.layers)], [questions[0].greedy])
    for question, ((base,),) in zip(questions, outputs, strict=True):
        yield question.row(base, base, control="base", cut=shard.vlm.layers)
