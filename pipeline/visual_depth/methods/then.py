"""Combining two methods into one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.methods.baselines import Resolution
from visual_depth.methods.by_attention import FastV
from visual_depth.methods.method import Call, ImageStep, Method, Passes, Step, TowerStep, Variant
from visual_depth.methods.suits import single_passes, steps_of


@dataclass(frozen=True)
class Then(Method):
    """Both methods apply. Each step acts at its own depth, on the tokens that reach it, and `first` wins a tie."""

    first: Method
    second: Method

    def __post_init__(self) -> None:
        if not (isinstance(self.first, Method) and isinstance(self.second, Method)):
            raise InputError(f"{self}: takes two methods, such as Resolution(0.5) and FastV(0.5)")
        if self.first.passes and self.second.passes:
            raise InputError(f"{self.label}: only one of the two may be a cascade")
        for each in single_passes(self):
            each.model_variant()

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        """Returns combinations of one saving in the tower and one in the decoder."""
        return [cls(resolution, FastV(0.5)) for resolution in Resolution.settings(layers)]

    def unsuited(self, family: Family) -> str | None:
        return self.first.unsuited(family) or self.second.unsuited(family)

    @property
    def label(self) -> str:
        return f"{self.first.label}+{self.second.label}"

    @property
    def needs_layer_order(self) -> bool:
        return self.first.needs_layer_order or self.second.needs_layer_order

    def with_layer_order(self, order: Sequence[int]) -> Method:
        return Then(self.first.with_layer_order(order), self.second.with_layer_order(order))

    @property
    def passes(self) -> Passes | None:
        """The passes of a cascade among the two, with the other method applied in both, or None if there is none."""
        for name, other in (("first", self.second), ("second", self.first)):
            if own := getattr(self, name).passes:
                first, second = (replace(self, **{name: each}) if each else other for each in own[:2])
                return Passes(first, second, own.is_sure)
        return None

    def model_variant(self) -> Variant:
        first, second = (vars(each.model_variant()) for each in (self.first, self.second))
        for name in (name for name in first if first[name] and second[name]):
            raise InputError(f"{self.label}: only one of the two may choose the {name}")
        return Variant(**{name: first[name] or second[name] for name in first})

    def tower_steps(self) -> list[TowerStep]:
        return [*self.first.tower_steps(), *self.second.tower_steps()]

    def image_steps(self) -> list[ImageStep]:
        return [*self.first.image_steps(), *self.second.image_steps()]

    def call_steps(self) -> list[Callable[[Call], Call]]:
        return [*self.first.call_steps(), *self.second.call_steps()]

    def steps(self, layers: int) -> list[Step]:
        return [*steps_of(self.first, layers), *steps_of(self.second, layers)]
