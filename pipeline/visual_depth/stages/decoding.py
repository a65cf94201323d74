"""Generates with each decoding strategy at each trained cut, without and with its adapter."""

from collections.abc import Iterator

from visual_depth.engine.adapters import stored_adapter
from visual_depth.engine.beams import Beams
from visual_depth.engine.strategies import Sampling, Strategy
from visual_depth.engine.vlm import Output
from visual_depth.spec.variants import Cut
from visual_depth.stages.cases import Case
from visual_depth.stages.job import Job
from visual_depth.stages.question import Question
from visual_depth.stages.recovery import adapter_folders
from visual_depth.stages.shard import SAMPLES_AT_ONCE, Shard
from visual_depth.store.parquet import Row
from visual_depth.tasks.prompts import written_form


def run(job: Job) -> None:
    Shard(job).write(_rows, SAMPLES_AT_ONCE)


def _rows(shard: Shard, cases: list[Case]) -> Iterator[Row]:
    vlm = shard.vlm
    questions = [Question(shard, case, written_form(shard.settings["task"])) for case in cases]
    uncut = vlm.generate([question.prompt for question in questions], [Cut(vlm.layers)], [questions[0].greedy])
    with_bases = [(question, base) for question, ((base,),) in zip(questions, uncut, strict=True)]
    for question, base in with_bases:
        yield question.row(base, base, control="base", cut=vlm.layers, adapted=False, strategy="greedy")
        yield from _every_strategy(question, base, [Cut(cut) for cut in shard.settings["cuts"]], adapted=False)
    for folder in adapter_folders(shard.job):
        with stored_adapter(vlm, folder) as cut:
            for question, base in with_bases:
                yield from _every_strategy(question, base, [cut], adapted=True)


def _every_strategy(question: Question, base: Output, cuts: list[Cut], adapted: bool) -> Iterator[Row]:
    strategies = _strategies(question)
    outputs = question.shard.vlm.generate([question.prompt], cuts, list(strategies.values()))[0]
    for cut, by_strategy in zip(cuts, outputs, strict=True):
        for (strategy, repeat), output in zip(strategies, by_strategy, strict=True):
            yield question.row(output, base, cut=cut.layer, adapted=adapted, strategy=strategy, repeat=repeat)


def _strategies(question: Question) -> dict[tuple[str, int], Strategy]:
    settings, length = question.shard.settings, question.greedy.max_new_tokens
    strategies: dict[tuple[str, int], Strategy] = {
        ("greedy", 0): question.greedy,
        ("beam", 0): Beams(length, settings["beams"]),
    }
    for repeat in range(settings["repeats"]):
        seed = f"{settings['seed']}/{question.case.sample.id}/{repeat}"
        for name, option in (("nucleus", "top_p"), ("top_k", "top_k"), ("temperature", "temperature")):
            strategies[name, repeat] = Sampling(length, seed, **{option: settings[option]})
    return strategies
