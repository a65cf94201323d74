"""Where image tokens lie in their image: [tokens, row and column], from 0 to 1, and NaN for a token with no place."""

from __future__ import annotations

from math import isqrt
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def grid(rows: int, columns: int, separated: bool = False) -> Tensor:
    """The centres of the cells, row by row. If `separated`, one more token ends each row."""
    import torch

    centres = torch.cartesian_prod((torch.arange(rows) + 0.5) / rows, (torch.arange(columns) + 0.5) / columns)
    padded = torch.nn.functional.pad(centres.view(rows, columns, 2), (0, 0, 0, int(separated)), value=torch.nan)
    return padded.flatten(0, 1)


def square(tokens: int, after: int = 0) -> Tensor:
    """One tile, and `after` separators. Tokens beyond a square number come first, as a class token does."""
    import torch

    side = isqrt(tokens)
    return torch.nn.functional.pad(grid(side, side), (0, 0, tokens - side**2, after), value=torch.nan)


def pooled(patches: Tensor, tokens: int) -> Tensor:
    """A square tile's [patches, values], averaged down to as many rows as `square(tokens)` has."""
    import torch

    side, fewer = isqrt(len(patches)), isqrt(tokens)
    means = torch.nn.functional.adaptive_avg_pool2d(patches[-(side**2) :].T.unflatten(1, (side, side)), fewer)
    return torch.cat([patches[: tokens - fewer**2], means.flatten(1).T])
