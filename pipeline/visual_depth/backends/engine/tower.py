"""One prompt's images in the vision tower."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from visual_depth.backends.engine.attention import without_cudnn
from visual_depth.backends.engine.instruments import check_finite, count_flops
from visual_depth.families.family import Family
from visual_depth.methods.method import View

# A tower's attention is weighed for this many queries at a time, since a large image has tens of thousands.
QUERIES_AT_ONCE = 512


class TowerAttention(NamedTuple):
    """A row for each token of the prompt, of zeros for text and separators."""

    weights: Tensor
    keys: Tensor
    flops: int


class TowerPass:
    """Runs the tower when something is first asked of it, and at most once."""

    def __init__(self, model: Any, family: Family, pixels: Callable[[], Mapping[str, Tensor]], view: View) -> None:
        """`attention` can be asked only of a pass whose view is watched."""
        self._model, self._family, self._pixels = model, family, pixels
        self._watcher = _Watcher() if view.watched else None

    @cached_property
    def features(self) -> Tensor:
        """[main and late, image tokens, width]"""
        watching = self._watcher.on(self._family.tower_attention(self._model)) if self._watcher else nullcontext()
        with without_cudnn(), watching:
            main, late = self._family.see(self._model, self._pixels())
        features = torch.stack([main, *(level.to(main.device) for level in late)])
        check_finite(features, "the image features")
        return features

    @cached_property
    def attention(self) -> Tensor:
        """[1, image tokens, 1 + head width]: the attention that each token's patches got, and then their key."""
        assert self._watcher
        tokens, class_token = self.features.shape[1], self._family.has_class_token(self._model)
        tiles = [
            torch.cat([_received(query[:, :1] if class_token else query, key, scale), key.float().mean(0)], 1)
            for query, key, scale in self._watcher.tiles
        ]
        return self._family.per_token(self._model, self._pixels(), tiles, tokens)[None]

    def features_flops(self) -> int:
        return count_flops(lambda: self.features)

    def attention_flops(self) -> int:
        _ = self.features  # Not to be counted here.
        return count_flops(lambda: self.attention)


def _received(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """[patches, 1]: the mean over heads and queries. Both are [heads, patches, head width]."""
    parts, keys = (scale * query.float()).split(QUERIES_AT_ONCE, 1), key.float().mT
    sums = torch.stack([(part @ keys).softmax(-1).mean(0).sum(0) for part in parts])
    return sums.sum(0)[:, None] / query.shape[1]


class _Watcher(TorchFunctionMode):
    """Notes the queries and keys that a module hands to the attention kernel, which gives no weights back."""

    def __init__(self) -> None:
        super().__init__()
        self.tiles: list[tuple[Tensor, Tensor, float]] = []

    def on(self, module: Any) -> Any:
        forward = module.forward

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        return patch.object(module, "forward", watched)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            self.tiles += [(query, key, kwargs["scale"]) for query, key in zip(*args[:2], strict=True)]
        return function(*args, **kwargs or {})
