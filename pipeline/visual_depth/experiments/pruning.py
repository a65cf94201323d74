"""The frontier: each cut beside other ways of spending the same FLOPs on image tokens."""

from collections.abc import Iterator

from visual_depth.experiments.cases import Case
from visual_depth.experiments.question import Asked, Outline, Question
from visual_depth.methods.by_attention import FastV
from visual_depth.methods.cuts import Cut
from visual_depth.methods.equal_cost import FastVAtCostOf, RandomAtCostOf
from visual_depth.spec.jobs import AtCuts


def requests(case: Case, settings: AtCuts, model: Outline) -> Iterator[Asked]:
    question = Question.in_each_form(case, settings)[0]
    yield question.base(model, cut=model.layers, method="cut")
    for cut in dict.fromkeys((model.layers, 0, *settings.cuts)):
        yield question.ask(Cut(cut), {"cut": cut, "method": "cut"})
    for cut in settings.cuts:
        yield question.ask(RandomAtCostOf(cut, hash((settings.seed, case.index))), {"cut": cut, "method": "random"})
        if cut > FastV.layer:
            yield question.ask(FastVAtCostOf(cut), {"cut": cut, "method": "fastv"})
