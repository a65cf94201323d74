"""Each decoding strategy at each trained cut, without and with its adapter."""

from collections.abc import Iterator

from visual_depth.experiments.cases import Case
from visual_depth.experiments.question import Asked, Outline, Question
from visual_depth.methods.cuts import Cut
from visual_depth.requests import Beams, Greedy, Sampling, Strategy
from visual_depth.spec.jobs import Decoding


def requests(case: Case, settings: Decoding, model: Outline) -> Iterator[Asked]:
    question = Question.written(case, settings)
    yield question.base(model, cut=model.layers, adapted=False, strategy="greedy")
    for adapted in (False, True):
        for cut in settings.cuts:
            for name, repeat, strategy in _strategies(case, settings):
                columns = {"cut": cut, "adapted": adapted, "strategy": name, "repeat": repeat}
                yield question.ask(
                    Cut(cut), columns, strategy=strategy, adapter=model.adapter(Cut(cut)) if adapted else None
                )


def _strategies(case: Case, settings: Decoding) -> Iterator[tuple[str, int, Strategy]]:
    length = settings.max_new_tokens
    yield "greedy", 0, Greedy(length)
    yield "beam", 0, Beams(length, settings.beams)
    for repeat in range(settings.repeats):
        seed = f"{settings.seed}/{case.sample.id}/{repeat}"
        yield "nucleus", repeat, Sampling(length, seed, top_p=settings.top_p)
        yield "top_k", repeat, Sampling(length, seed, top_k=settings.top_k)
        yield "temperature", repeat, Sampling(length, seed, temperature=settings.temperature)
