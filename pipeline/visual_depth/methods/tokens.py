"""One prompt between two layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Tokens:
    """A row for each token that is present. `states` and `late` are on the model's device, the rest on the CPU."""

    states: Tensor
    """[tokens, width]"""
    order: Tensor
    """Each token's index in the whole prompt, increasing. Masks and windows go by it."""
    positions: Tensor
    """[tokens, axes], for the rotary embedding."""
    image: Tensor
    """Which image or tile a token belongs to, or -1 for text."""
    cell: Tensor
    """[tokens, 2]: its row and column there, from 0 to 1. NaN for text and separators."""
    late: Tensor
    """[tokens, layers, width]: features still to be added, one after each of the next layers. Usually none."""
    frozen: Tensor
    """A frozen token is attended to, but passes through the layers unchanged."""

    def __len__(self) -> int:
        return self.order.shape[0]

    @property
    def is_image(self) -> Tensor:
        return self.image >= 0

    def replace(self, **fields: Any) -> Tokens:
        return replace(self, **fields)

    def keep(self, mask: Tensor) -> Tokens:
        """Only the tokens where the boolean `mask` is true."""
        import torch

        if mask.dtype != torch.bool or mask.shape != self.order.shape:
            raise ValueError(
                f"keep takes a boolean for each of {len(self)} tokens, not {mask.dtype} {list(mask.shape)}"
            )
        rows = mask.cpu().nonzero()[:, 0]
        return self if len(rows) == len(self) else self.map(lambda field: field[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> Tokens:
        return Tokens(**{name: change(field) for name, field in vars(self).items()})

    @staticmethod
    def joined(parts: Sequence[Tokens]) -> Tokens:
        import torch

        first = vars(parts[0])
        return Tokens(**{name: torch.cat([vars(part)[name].to(first[name]) for part in parts]) for name in first})
