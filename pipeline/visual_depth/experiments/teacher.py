"""Base's replies to the training samples, which every adapter learns from."""

from collections.abc import Iterator

from visual_depth.experiments.cases import Case
from visual_depth.experiments.question import Asked, Outline, Question
from visual_depth.spec.jobs import Generating


def requests(case: Case, settings: Generating, model: Outline) -> Iterator[Asked]:
    yield Question.written(case, settings).base(model, cut=model.layers)
