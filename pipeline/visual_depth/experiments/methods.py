"""Every setting of every method, with base and its controls."""

import json
from collections.abc import Iterator, Sequence
from functools import cache

from visual_depth.errors import InputError
from visual_depth.experiments.cases import Case
from visual_depth.experiments.question import Asked, Outline, Question
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import find, from_entry, sources_of
from visual_depth.spec.jobs import Comparing, Distilling, Setting


def requests(case: Case, settings: Comparing, model: Outline) -> Iterator[Asked]:
    question = Question.in_each_form(case, settings)[0]
    yield question.base(model, cut=model.layers)
    for setting in settings.methods:
        method = rebuilt(setting, model.layer_order)
        columns = {"method": type(method).__name__, "setting": setting.label, "adapted": bool(setting.adapter)}
        yield question.ask(method, columns, adapter=model.adapter(method) if setting.adapter else None)
    yield from question.controls(model)


def rebuilt(setting: Setting, layer_order: Sequence[int]) -> Method:
    method = _loaded(json.dumps(setting.entry), json.dumps(setting.sources, sort_keys=True))
    return method.with_layer_order(layer_order) if setting.calibrated else method


def trained_for(settings: Distilling, layer_order: Sequence[int]) -> Method:
    if settings.setting:
        return rebuilt(settings.setting, layer_order)
    assert settings.cut is not None
    return Cut(settings.cut)


@cache
def _loaded(entry: str, sources: str) -> Method:
    method = from_entry(json.loads(entry), find)
    if sources_of(method) != json.loads(sources):
        raise InputError(f"the code of {method.label} was edited after this run began: run again")
    return method
