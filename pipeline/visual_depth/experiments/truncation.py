"""Every cut, with base and its controls."""

from collections.abc import Iterator

from visual_depth.experiments.cases import Case
from visual_depth.experiments.question import Asked, Outline, Question
from visual_depth.methods.cuts import Cut
from visual_depth.spec.jobs import AtCuts


def requests(case: Case, settings: AtCuts, model: Outline) -> Iterator[Asked]:
    for question in Question.in_each_form(case, settings):
        yield from cuts_and_controls(question, settings.cuts, model)


def cuts_and_controls(question: Question, cuts: list[int], model: Outline) -> Iterator[Asked]:
    yield question.base(model, cut=model.layers)
    for cut in cuts:
        yield question.ask(Cut(cut), {"cut": cut})
    yield from question.controls(model)
