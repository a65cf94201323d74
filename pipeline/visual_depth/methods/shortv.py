"""ShortV (arXiv 2504.00502). Layers are ranked on the training samples at hand, not on GQA and Flickr30k."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from visual_depth.errors import InputError
from visual_depth.methods.method import Method, Step, check_count
from visual_depth.methods.steps import Freeze


@dataclass(frozen=True)
class ShortV(Method):
    """Image tokens pass unchanged through the first `frozen` layers of `order`, where the text still reads them."""

    frozen: int
    order: tuple[int, ...] = ()
    """The layers, counted from 1, with the one that image tokens need least first. `VLM.layer_order` finds it."""

    def __post_init__(self) -> None:
        check_count(self, "frozen", self.frozen, 0)
        if not isinstance(self.order, list | tuple):
            raise InputError(f"{self}: `order` is a list of layers")
        object.__setattr__(self, "order", tuple(self.order))
        for layer in self.order:
            check_count(self, "order", layer, 1)
        if len(set(self.order)) < len(self.order) or 0 < len(self.order) < self.frozen:
            raise InputError(f"{self}: `order` names at least {self.frozen} layers, each once")

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(count) for count in dict.fromkeys(-(-layers * fifths // 5) for fifths in (1, 2, 3, 4, 5))]

    @property
    def label(self) -> str:
        return f"ShortV({self.frozen})"

    @property
    def needs_layer_order(self) -> bool:
        return self.frozen > 0 and not self.order

    def with_layer_order(self, order: Sequence[int]) -> Method:
        return replace(self, order=tuple(order)) if self.needs_layer_order else self

    def steps(self, layers: int) -> list[Step]:
        if max((self.frozen, *self.order)) > layers:
            raise InputError(f"this model has {layers} layers")
        if self.needs_layer_order:
            raise InputError("it needs an `order`, such as vlm.layer_order(training_examples)")
        frozen = set(self.order[: self.frozen])
        changes = (layer for layer in range(1, layers + 1) if (layer in frozen) != (layer - 1 in frozen))
        return [Freeze(layer - 1, layer in frozen) for layer in changes]


def ranked_layers(divergences: Iterable[tuple[int, float]]) -> tuple[int, ...]:
    """Returns the layers, with the one that image tokens need least first.

    It takes each sample's (layer, first token's KL with the image tokens frozen in that layer).
    """
    totals: dict[int, float] = defaultdict(float)
    for layer, divergence in divergences:
        totals[layer] += divergence
    if not totals:
        raise InputError("ranking the layers needs at least one training sample with an image")
    return tuple(sorted(totals, key=totals.__getitem__))
