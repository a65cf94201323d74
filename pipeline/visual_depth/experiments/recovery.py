"""Each trained cut, without and with its adapter, on images that training never saw."""

from collections.abc import Iterator

from visual_depth.experiments.cases import Case
from visual_depth.experiments.question import Asked, Outline, Question
from visual_depth.methods.cuts import Cut
from visual_depth.spec.jobs import AtCuts


def requests(case: Case, settings: AtCuts, model: Outline) -> Iterator[Asked]:
    for question in Question.in_each_form(case, settings):
        yield question.base(model, cut=model.layers, adapted=False)
        # An adapter that never sees the image shows what style alone earns.
        for control, cut in [("style_only", 0), *((None, cut) for cut in settings.cuts)]:
            for adapter in (None, model.adapter(Cut(cut))):
                yield question.ask(
                    Cut(cut), {"control": control, "cut": cut, "adapted": bool(adapter)}, adapter=adapter
                )
