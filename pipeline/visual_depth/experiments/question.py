"""One sample put to the model in one form, and the requests that are made of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from visual_depth.data.prompts import forms_of, likeliest, written_form
from visual_depth.experiments.cases import Case, turn_of
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import adapter_name
from visual_depth.names import Form
from visual_depth.requests import Adapter, Request, Strategy, Turn
from visual_depth.spec.jobs import Generating


class Outline(NamedTuple):
    """What can be known of a model without loading it."""

    layers: int
    adapters: Mapping[str, Adapter]
    """By the name of each one's folder."""
    layer_order: Sequence[int] = ()
    """For the methods that need the layers ranked."""

    def adapter(self, setting: Method) -> Adapter:
        return self.adapters[adapter_name(setting)]


class Asked(NamedTuple):
    form: Form
    columns: Mapping[str, Any]
    """What tells its row from the sample's others."""
    request: Request


@dataclass(frozen=True)
class Question:
    case: Case
    form: Form
    settings: Generating

    @classmethod
    def in_each_form(cls, case: Case, settings: Generating) -> list["Question"]:
        return [cls(case, form, settings) for form in forms_of(case.sample, settings.task)]

    @classmethod
    def written(cls, case: Case, settings: Generating) -> "Question":
        return cls(case, written_form(settings.task, case.sample), settings)

    @cached_property
    def turn(self) -> Turn:
        return turn_of(self.case.sample, self.form, self.settings)

    @cached_property
    def greedy(self) -> Strategy:
        return likeliest(self.case.sample, self.form, self.settings.max_new_tokens)

    def ask(self, method: Method, columns: Mapping[str, Any], **changes: Any) -> Asked:
        """Its greedy reply, unless `changes` to the request say otherwise."""
        request = Request(turn=self.turn, method=method, strategy=self.greedy, reference=self.turn)
        return Asked(self.form, columns, replace(request, **changes) if changes else request)

    def base(self, model: Outline, **columns: Any) -> Asked:
        return self.ask(Cut(model.layers), {"control": "base", **columns})

    def controls(self, model: Outline) -> Iterator[Asked]:
        """Base once more in another batch, base without the image, and base with another sample's."""
        changes: dict[str, dict[str, Any]] = {
            "noise_floor": {"replica": 1},
            "no_image": {"turn": replace(self.turn, images=())},
        }
        if (wrong := self.case.wrong_images) is not None:
            changes["wrong_image"] = {"turn": replace(self.turn, images=wrong)}
        for control, change in changes.items():
            yield self.ask(Cut(model.layers), {"control": control, "cut": model.layers}, **change)
