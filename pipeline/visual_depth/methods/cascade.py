"""The cascade: a cheap setting answers first, and a more expensive one only where that reply is unsure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from visual_depth.errors import InputError
from visual_depth.methods.baselines import Resolution
from visual_depth.methods.method import Method, Passes, check_share

CONFIDENCES: dict[str, Callable[[Sequence[float]], float]] = {"mean": fmean, "least": min}


@dataclass(frozen=True)
class Cascade(Method):
    """`first` answers. If its confidence is under `threshold`, `then` answers in its place, which by default is base.

    The confidence is the geometric `mean` of the probabilities of the reply's tokens, or the `least` of them.
    """

    first: Method
    threshold: float
    then: Method | None = None
    by: Literal["mean", "least"] = "mean"

    def __post_init__(self) -> None:
        for each in (self.first, *[self.then] * (self.then is not None)):
            if not isinstance(each, Method) or each.passes:
                raise InputError(f"Cascade takes settings that answer once, such as Resolution(0.25), not {each!r}")
        check_share(self, self.threshold, "threshold")
        if self.by not in CONFIDENCES:
            raise InputError(f"{self}: `by` is 'mean' or 'least'")

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(Resolution(scale), threshold) for scale in (0.5, 0.25) for threshold in (0.9, 0.8, 0.6)]

    @property
    def passes(self) -> Passes:
        return Passes(self.first, self.then, self.is_sure)

    def is_sure(self, log_probabilities: Sequence[float]) -> bool:
        return math.exp(CONFIDENCES[self.by](log_probabilities)) >= self.threshold

    @property
    def label(self) -> str:
        then, by = f", then={self.then.label}" if self.then else "", f", by={self.by!r}" * (self.by != "mean")
        return f"Cascade({self.first.label}, {self.threshold!r}{then}{by})"

    @property
    def needs_layer_order(self) -> bool:
        return self.first.needs_layer_order or bool(self.then and self.then.needs_layer_order)

    def with_layer_order(self, order: Sequence[int]) -> Method:
        then = self.then and self.then.with_layer_order(order)
        return replace(self, first=self.first.with_layer_order(order), then=then)
