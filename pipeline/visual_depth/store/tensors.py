"""Matrices as Parquet rows, bit for bit in the model's dtype."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from visual_depth.store.parquet import Row

if TYPE_CHECKING:
    from torch import Tensor


def as_row(matrix: Tensor) -> Row:
    import torch

    return {
        "dtype": str(matrix.dtype).removeprefix("torch."),
        "tokens": matrix.shape[0],
        "width": matrix.shape[1],
        "values": matrix.cpu().contiguous().view(torch.uint8).numpy().tobytes(),
    }


def as_array(row: Row) -> NDArray[np.float32]:
    """float32 holds every value of the three stored dtypes exactly."""
    if row["dtype"] == "bfloat16":  # NumPy has none, but it is the upper half of a float32.
        values = (np.frombuffer(row["values"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(row["values"], row["dtype"]).astype(np.float32)
    return values.reshape(row["tokens"], row["width"])
