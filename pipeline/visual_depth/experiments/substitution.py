"""The grid of substitutions, with its controls."""

from collections.abc import Iterator
from dataclasses import replace

from visual_depth.config.sections import substitution_pairs
from visual_depth.experiments.cases import Case
from visual_depth.experiments.question import Asked, Outline, Question
from visual_depth.methods.cuts import CONTROLS, Substitute
from visual_depth.spec.jobs import Substituting


def requests(case: Case, settings: Substituting, model: Outline) -> Iterator[Asked]:
    question = Question.in_each_form(case, settings)[0]
    yield question.base(model)
    for modality, controls in CONTROLS.items():
        for control in (None, *(controls if settings.controls else ())):
            turn = question.turn
            if control == "wrong_donor":
                if not case.wrong_images:
                    continue
                turn = replace(turn, donor=case.wrong_images)
            for source, target in substitution_pairs(model.layers, settings.step):
                method = Substitute(modality, source, target, control)
                yield question.ask(method, vars(method), turn=turn)
