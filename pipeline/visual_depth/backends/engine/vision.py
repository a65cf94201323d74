"""One pass through the vision tower: its features, what it attended to, and the FLOPs that it took."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from visual_depth.backends.engine.attention import without_cudnn
from visual_depth.backends.engine.instruments import check_finite, count_flops, flop_counter
from visual_depth.backends.engine.kernels import tile_attention
from visual_depth.backends.engine.tower import TowerLoop
from visual_depth.backends.engine.tuning import in_int8, tuned
from visual_depth.families.family import Family
from visual_depth.methods.method import View

# A tower's attention is weighed for this many queries at a time, since a large image has tens of thousands.
QUERIES_AT_ONCE = 512
# A tile's queries and keys, each [heads, patches, head width], and their scale.
Attending = tuple[Tensor, Tensor, float]


class TowerPass:
    """Runs the tower when something is first asked of it, and at most once."""

    def __init__(
        self, model: Any, family: Family, pixels: Callable[[], Mapping[str, Tensor]], view: View, loop: TowerLoop | None
    ) -> None:
        """Prepares a pass. `attention` and `states` can be read only if the view records the attention."""
        self._model, self._family, self._pixels, self._loop = model, family, pixels, loop
        self._recorder = _AttentionRecorder(model, family.tower_attention(model)) if view.records_attention else None
        self._int8 = view.int8

    @cached_property
    def features(self) -> Tensor:
        """The image features, as [main and late, image tokens, width]."""
        with ExitStack() as contexts:
            contexts.enter_context(without_cudnn())
            contexts.enter_context(tuned())
            if self._int8:
                contexts.enter_context(in_int8(self._model, self._family))
            if loop := self._loop:
                loop.dropped = []
                contexts.enter_context(loop.installed())
                if loop.shared:  # Those that go on from its states must know what these took.
                    loop.flops_so_far = contexts.enter_context(flop_counter()).get_total_flops
            if self._recorder:
                contexts.enter_context(self._recorder.recording(loop))
            main, late = self._family.image_features(self._model, self._pixels())
        features = torch.stack([main, *(level.to(main.device) for level in late)])
        check_finite(features, "the image features")
        return features

    @cached_property
    def attention(self) -> Tensor:
        """The attention that each token's patches got, and then their key: [1, image tokens, 1 + head width]."""
        assert self._recorder
        _, class_token = self.features, self._family.has_class_token(self._model)
        return self._per_token(
            torch.cat([_received(query[:, :1] if class_token else query, key, scale), key.float().mean(0)], 1)
            for query, key, scale in self._recorder.tiles
        )

    @cached_property
    def states(self) -> Tensor:
        """Each token's mean state after the layer that is recorded: [1, image tokens, the tower's width]."""
        assert self._recorder
        _ = self.features
        lengths = [key.shape[1] for _, key, _ in self._recorder.tiles]
        return self._per_token(torch.cat(self._recorder.states).float().split(lengths))

    @cached_property
    def dropped(self) -> Tensor:
        """The share of each token's patches that steps dropped: [1, image tokens, 1]."""
        _ = self.features
        assert self._loop and self._loop.dropped
        return self._per_token(tile.float()[:, None] for tile in self._loop.dropped)

    def _per_token(self, tiles: Iterable[Tensor]) -> Tensor:
        return self._family.per_token(self._model, self._pixels(), list(tiles), self.features.shape[1])[None]

    def features_flops(self) -> int:
        """Counts the FLOPs of the features, as if no layer were shared with another setting."""
        return count_flops(lambda: self.features) + (self._loop.reused_flops if self._loop else 0)

    def attention_flops(self) -> int:
        _ = self.features  # Not to be counted here.
        return count_flops(lambda: self.attention)


def _received(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """Returns the mean attention on each patch, as [patches, 1]. Both inputs are [heads, patches, head width]."""
    parts, keys = (scale * query.float()).split(QUERIES_AT_ONCE, 1), key.float().mT
    sums = torch.stack([(part @ keys).softmax(-1).mean(0).sum(0) for part in parts])
    return sums.sum(0)[:, None] / query.shape[1]


class _AttentionRecorder(TorchFunctionMode):
    """Notes the queries and keys that a module hands to the attention kernel, which gives no weights back."""

    def __init__(self, model: Any, attention: Any) -> None:
        super().__init__()
        self.tiles: list[Attending] = []
        self.states: list[Tensor] = []
        self._attention = attention
        self._layer = next(module for module in model.modules() if attention in module.children())

    @contextmanager
    def recording(self, loop: TowerLoop | None) -> Iterator[None]:
        forward = self._attention.forward

        def recorded(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        if loop:
            loop.on_attention = lambda module, tiles: self.tiles.extend(tiles() if module is self._attention else ())
        with (
            nullcontext() if loop else patch.object(self._attention, "forward", recorded),
            self._layer.register_forward_hook(lambda _, __, output: self.states.append(output.flatten(0, -2))),
        ):
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.nn.functional.scaled_dot_product_attention, tile_attention):
            self.tiles += [(query, key, kwargs["scale"]) for query, key in zip(*args[:2], strict=True)]
        return function(*args, **kwargs or {})
