"""Average pooling on the grid, a baseline of VLMUniPruneBench (github.com/TianfanPeng/VLMUniPruneBench).

That pools each tile to a fixed count, in windows that may overlap. We pool to a share of each side, since grids
differ, and a token joins the one window that holds its centre.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.methods.method import Method, Step
from visual_depth.methods.parameters import check_scale
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from visual_depth.engine.seen import Seen


@dataclass(frozen=True)
class Pool(Method):
    """Before the decoder, each side of each tile's grid is averaged down to `scale` of its length."""

    scale: float

    def __post_init__(self) -> None:
        check_scale(self, self.scale)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(scale) for scale in (0.875, 0.75, 0.5, 0.25)]

    def steps(self, layers: int) -> list[Step]:
        return [PoolGrid(0, self.scale)]


@dataclass(frozen=True)
class PoolGrid(Step):
    """A window's mean takes the place of the token nearest to the window's centre. Separators stay."""

    scale: float

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        import torch

        into = torch.arange(len(tokens))
        for tile, rows in tokens.rows_by_tile().items():
            sides = torch.tensor(seen.grid(tile))
            pooled = (sides * self.scale + 0.5).long().clamp(min=1)
            # In whole numbers, so that a centre on a window's edge falls the same way on every machine.
            centres = (2 * sides * tokens.cell[rows]).round().long() * pooled
            windows, offsets = centres // (2 * sides), (centres % (2 * sides) - sides).abs().sum(1)
            _, window = (windows[:, 0] * pooled[1] + windows[:, 1]).unique(return_inverse=True)
            ranks = offsets * len(tokens) + rows
            nearest = ranks.scatter_reduce(0, window, ranks, "amin", include_self=False)
            into[rows] = nearest[window] % len(tokens)
        return tokens.merge(into)
