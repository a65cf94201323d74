"""DivPrune (arXiv 2503.02175). The tokens that stay keep their positions, where its authors renumber them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from visual_depth.methods.method import SHARES, Method, Step
from visual_depth.methods.parameters import check_share
from visual_depth.methods.similarity import cosines
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from visual_depth.engine.seen import Seen


@dataclass(frozen=True)
class DivPrune(Method):
    """A `share` of the image tokens enters the decoder, chosen to lie far from each other."""

    share: float

    def __post_init__(self) -> None:
        check_share(self, self.share)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(share) for share in SHARES]

    def steps(self, layers: int) -> list[Step]:
        return [KeepDiverse(0, self.share)]


@dataclass(frozen=True)
class KeepDiverse(Step):
    share: float

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        kept, rows = ~tokens.is_image, tokens.is_image.nonzero()[:, 0]
        if count := round(self.share * len(rows)):
            states = tokens.states[rows]
            kept[rows[_farthest_first(1 - cosines(states, states).numpy(), count)]] = True
        return tokens.keep(kept)

    @property
    def share_left(self) -> float:
        return self.share


def _farthest_first(distances: Any, count: int) -> list[int]:
    """The token whose nearest neighbour is farthest, and then each time the one farthest from all chosen."""
    import numpy as np

    np.fill_diagonal(distances, np.inf)
    chosen = [int(distances.min(1).argmax())]
    np.fill_diagonal(distances, -np.inf)  # No token is chosen twice, even among identical ones.
    to_chosen = distances[chosen[0]]
    while len(chosen) < count:
        chosen.append(int(to_chosen.argmax()))
        to_chosen = np.minimum(to_chosen, distances[chosen[-1]])
    return chosen
