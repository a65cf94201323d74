"""Generates the frontier: each cut beside other ways of spending the same FLOPs on image tokens."""

from collections.abc import Iterator

from visual_depth.spec.variants import Cut, FastV, KeepRandom, Variant
from visual_depth.stages.cases import Case
from visual_depth.stages.job import Job
from visual_depth.stages.question import Question
from visual_depth.stages.shard import Shard
from visual_depth.store.parquet import Row
from visual_depth.tasks.prompts import FORMS


def run(job: Job) -> None:
    Shard(job).write(_rows)


def _rows(shard: Shard, cases: list[Case]) -> Iterator[Row]:
    vlm, cuts = shard.vlm, shard.settings["cuts"]
    question = Question(shard, cases[0], FORMS[shard.settings["task"]][0])
    tokens = question.prompt.image_tokens, question.prompt.text_tokens
    variants: dict[tuple[str, int], Variant] = {("cut", cut): Cut(cut) for cut in (vlm.layers, 0, *cuts)}
    for cut in cuts:
        seed = hash((shard.settings["seed"], question.case.index))
        variants["random", cut] = KeepRandom(vlm.decoder.shape.share_at_equal_cost(*tokens, cut, 0), seed)
        if cut > FastV.layer:
            variants["fastv", cut] = FastV(vlm.decoder.shape.share_at_equal_cost(*tokens, cut, FastV.layer))

    outputs = vlm.generate([question.prompt], list(variants.values()), [question.greedy])[0]
    base = outputs[0][0]
    yield question.row(base, base, control="base", cut=vlm.layers, method="cut")
    for (method, cut), (output,) in zip(variants, outputs, strict=True):
        yield question.row(output, base, cut=cut, method=method)
