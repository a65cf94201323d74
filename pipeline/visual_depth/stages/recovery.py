"""Generates at each trained cut, without and with its adapter, on images that training never saw."""

from collections.abc import Iterator
from pathlib import Path

from visual_depth.engine.adapters import stored_adapter
from visual_depth.engine.vlm import Output
from visual_depth.spec.variants import Cut
from visual_depth.stages.cases import Case
from visual_depth.stages.job import Job
from visual_depth.stages.question import Question
from visual_depth.stages.shard import SAMPLES_AT_ONCE, Shard
from visual_depth.store.parquet import Row
from visual_depth.tasks.prompts import FORMS


def run(job: Job) -> None:
    Shard(job).write(_rows, SAMPLES_AT_ONCE)


def adapter_folders(job: Job) -> list[Path]:
    return [path.parent for path in job.paths("adapters/*/*/*/loss.parquet")]


def _rows(shard: Shard, cases: list[Case]) -> Iterator[Row]:
    vlm, cuts = shard.vlm, shard.settings["cuts"]
    for form in FORMS[shard.settings["task"]]:
        questions = [Question(shard, case, form) for case in cases]
        unadapted = _at_cuts(questions, [0, *cuts, vlm.layers])
        adapted: dict[int, list[Output]] = {}
        for folder in adapter_folders(shard.job):
            with stored_adapter(vlm, folder) as cut:
                adapted |= _at_cuts(questions, [cut.layer])

        for index, question in enumerate(questions):
            base = unadapted[vlm.layers][index]
            yield question.row(base, base, control="base", cut=vlm.layers, adapted=False)
            # An adapter that never sees the image shows what style alone earns.
            for control, layer in [("style_only", 0), *((None, layer) for layer in cuts)]:
                for outputs in (unadapted, adapted):
                    keys = {"control": control, "cut": layer, "adapted": outputs is adapted}
                    yield question.row(outputs[layer][index], base, **keys)


def _at_cuts(questions: list[Question], cuts: list[int]) -> dict[int, list[Output]]:
    first, prompts = questions[0], [question.prompt for question in questions]
    outputs = first.shard.vlm.generate(prompts, [Cut(cut) for cut in cuts], [first.greedy])
    return {cut: [by_cut[index][0] for by_cut in outputs] for index, cut in enumerate(cuts)}
