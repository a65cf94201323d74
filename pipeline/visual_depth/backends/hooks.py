"""The points at which a study or a timer reaches into a local model's replies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# (key, compute) -> a tensor of three dimensions, such as features of [main and late, image tokens, width]
VisionCache = Callable[[str, Callable[[], "Tensor"]], "Tensor"]


def uncached(key: str, compute: Callable[[], Tensor]) -> Tensor:
    """Computes the tower's output every time."""
    return compute()


@dataclass
class Hooks:
    """What a local model calls while it answers, and whether it counts its work."""

    vision_cache: VisionCache = uncached
    shares_images: bool = True
    """Whether the requests of a batch that show the same images share the tower's and the decoder's work on them."""
    counts_flops: bool = True
    """Whether a reply's trace has the FLOPs of the tower and of the steps. Counting them takes time."""
    on_first_token: Callable[[], object] = lambda: None
    """A callback for the moment when a batch's prefill has given its first logits."""
    on_load: Callable[[Any], object] = lambda sibling: None
    """A callback that gets each model which is loaded for a setting's other weights, before it answers."""

    @contextmanager
    def changed(self, **values: Any) -> Iterator[None]:
        """Gives some of the hooks other values for the length of the block."""
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)
