"""How alike tokens are."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def cosines(rows: Tensor, columns: Tensor) -> Tensor:
    """Between each of `rows` and each of `columns`. In float32, as bfloat16 would tie most, and on the CPU."""
    from torch.nn.functional import normalize

    return (normalize(rows.detach().float()) @ normalize(columns.detach().float()).T).cpu()
