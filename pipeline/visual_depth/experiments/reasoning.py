"""A direct answer and a reasoning chain at each cut."""

from collections.abc import Iterator
from dataclasses import replace

from visual_depth.data.prompts import chain_sections
from visual_depth.experiments.cases import Case
from visual_depth.experiments.question import Asked, Outline, Question
from visual_depth.experiments.truncation import cuts_and_controls
from visual_depth.requests import Chain
from visual_depth.scoring.answers import TAG
from visual_depth.spec.jobs import Reasoning


def requests(case: Case, settings: Reasoning, model: Outline) -> Iterator[Asked]:
    if not case.sample.choices:
        return
    for form, columns, request in cuts_and_controls(Question(case, "letter", settings), settings.cuts, model):
        yield Asked(form, {**columns, "regime": "direct", "section": "answer"}, request)
    chain = Chain(tuple(chain_sections(settings.section_tokens)), TAG.pattern, settings.staged)
    for form, columns, request in cuts_and_controls(Question(case, "chain", settings), settings.cuts, model):
        yield Asked(form, {**columns, "regime": "chain"}, replace(request, strategy=chain, reference=None))
