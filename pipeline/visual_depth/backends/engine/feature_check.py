"""The self-check of the vision tower, which is kept apart so that its rounding is not blamed on the decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from visual_depth.errors import InputError
from visual_depth.methods.tokens import Tokens
from visual_depth.store.identity import dtype_name

# These cover all of a tower's layers at once, so they are wider than those for one layer of the decoder. Features of
# the wrong layer, tile or place differ by about their whole length.
FEATURE_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


class Disagreement(InputError):
    """An error that says that our run of a model differs from the stock one by more than rounding explains."""


@contextmanager
def on_our_features(model: Any, ours: Tokens) -> Iterator[None]:
    """Compares the stock tower's features with those in `ours`, and has the stock model go on from ours.

    The stock tower runs once, however often the model is called with these images.
    """
    see, kept = model.model.get_image_features, list[Any]()

    @wraps(see)
    def see_once(*args: Any, **kwargs: Any) -> Any:
        if not kept:
            kept.append(seen := see(*args, **kwargs))
            stock_levels = [seen.pooler_output, *(getattr(seen, "deepstack_features", None) or ())]
            levels = [ours.states[ours.is_image], *ours.late[ours.is_image].unbind(1)]
            # A level that we lack stays the stock model's, and shows in the states.
            for own, stock in zip(levels, stock_levels, strict=False):
                _replace(own, [stock] if torch.is_tensor(stock) else list(stock), model.dtype)
        return copy(kept[0])

    with patch.object(model.model, "get_image_features", see_once):
        yield


def _replace(own: Tensor, parts: list[Tensor], dtype: torch.dtype) -> None:
    """Overwrites the stock features of each image with our own, if the two agree."""
    stock = torch.cat([part.flatten(end_dim=-2) for part in parts]).float()
    size = float(((own.to(stock) - stock).norm(dim=1) / stock.norm(dim=1).clamp(min=1e-20)).mean())
    if not size <= FEATURE_TOLERANCES[dtype]:
        raise Disagreement(
            f"{size:.2g} in the image features, and {dtype_name(dtype)} allows {FEATURE_TOLERANCES[dtype]}"
        )
    for part, rows in zip(parts, own.split([part.shape[:-1].numel() for part in parts]), strict=True):
        part.copy_(rows.view(part.shape))
