"""From a turn to the tokens that the decoder reads, with its images' pass through the vision tower."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from visual_depth.backends.engine.attention import without_cudnn
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.instruments import check_finite, count_flops
from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.methods.method import STOCK_VIEW, View
from visual_depth.methods.tokens import Tokens

# A tower's attention is weighed for this many queries at a time, since a large image has tens of thousands.
QUERIES_AT_ONCE = 512
# (key, compute) -> a tensor of three dimensions, such as features of [main and late, image tokens, width]
VisionCache = Callable[[str, Callable[[], Tensor]], Tensor]
FLOPS_KEY = "-operations"  # Ends the key of a count, which is cached as the features are.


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


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: Tokens
    opening: tuple[int, ...] = ()
    """The ids before its first image, or its last token. Prompts that open alike have equal states there."""
    donor_states: Mapping[int, Tensor] = field(default_factory=dict)
    taught: int = 0
    """In training, how many of the tokens are a reply that follows the prompt."""
    vision_flops: int = 0
    tower_attention: TowerAttention | None = None
    pixels: str = ""
    """Their digest."""

    @cached_property
    def image_tokens(self) -> int:
        return int(self.tokens.is_image.sum())

    @property
    def text_tokens(self) -> int:
        return len(self.tokens) - self.image_tokens

    @cached_property
    def next_position(self) -> int:
        return int(self.tokens.positions.max()) + 1

    def followed_by(self, reply: Tensor) -> "Prompt":
        """With a reply's embeddings fed in whole. It shares no opening, since each example has its own dropout."""
        count, own = torch.arange(len(reply)), self.tokens
        positions = self.next_position + count[:, None].expand(-1, own.positions.shape[1])
        more = _text(reply, positions, own.late.shape[1]).replace(order=len(own) + count)
        return replace(self, tokens=Tokens.joined([own, more]), opening=(), taught=len(reply))

    def split(self, tokens: Tokens) -> tuple[Tokens, Tokens | None]:
        """The prompt's own tokens, which are all that a step may see, and those of a taught reply."""
        if not self.taught:
            return tokens, None
        return tokens.map(lambda rows: rows[: -self.taught]), tokens.map(lambda rows: rows[-self.taught :])


class Encoder:
    def __init__(self, model: Any, family: Family, decoder: Decoder) -> None:
        self.vision_cache: VisionCache = lambda key, compute: compute()
        self._model = model
        self._family = family
        self._decoder = decoder
        self._known_flops: dict[str, int] = {}

    @torch.inference_mode()
    def __call__(self, inputs: Mapping[str, Tensor], view: View = STOCK_VIEW, ran: TowerPass | None = None) -> Prompt:
        """`inputs` have had the view's image steps. `ran` is what `see` gave for them, and spares another pass."""
        token_ids = inputs["input_ids"][0]
        is_image = token_ids == self._model.config.image_token_id
        # In some vocabularies the placeholder has no embedding.
        states = self._decoder.embed(token_ids.masked_fill(is_image, 0))
        positions = self._family.positions(self._model, inputs)
        opening = tuple(token_ids[is_image.cumsum(0) == 0][: len(token_ids) - 1].tolist())
        if not is_image.any():
            return Prompt(_text(states, positions, 0), opening)
        tower, pixels = self._tower(inputs, view), self._digest(inputs)
        vision_flops = self._flops(view.plain, inputs, tower.features_flops)
        features = self.vision_cache(view.plain.key(pixels), lambda: (ran or tower).features).to(states)
        if features.shape[1] != is_image.sum():
            raise InputError(
                f"the processor made room for {int(is_image.sum()):,} image tokens, and the vision tower gave "
                f"{features.shape[1]:,}: a `processor` option, or the checkpoint's processor, does not suit this model"
            )
        tokens = _text(states, positions, len(features) - 1)
        tokens.states[is_image], tokens.late[is_image] = features[0], features[1:].transpose(0, 1)
        tiles = self._family.cells(self._model, inputs)
        tokens.image[is_image] = torch.repeat_interleave(torch.tensor([len(tile) for tile in tiles]))
        tokens.cell[is_image] = torch.cat(tiles)
        if not view.watched:
            return Prompt(tokens, opening, vision_flops=vision_flops, pixels=pixels)
        flops = self._flops(view, inputs, tower.attention_flops)
        (attention,) = self.vision_cache(view.key(pixels), lambda: (ran or tower).attention).to(states.device)
        rows = attention.new_zeros(len(tokens), attention.shape[1])
        rows[is_image] = attention
        noted = TowerAttention(rows[:, 0], rows[:, 1:], flops)
        return Prompt(tokens, opening, vision_flops=vision_flops, pixels=pixels, tower_attention=noted)

    def see(self, inputs: Mapping[str, Tensor], view: View = STOCK_VIEW) -> TowerPass:
        """Runs the vision tower, past any cache."""
        tower = self._tower(inputs, view)
        _ = tower.attention if view.watched else tower.features
        return tower

    def _tower(self, inputs: Mapping[str, Tensor], view: View) -> TowerPass:
        return TowerPass(self._model, self._family, cache(lambda: self.on_device(self._pixels(inputs))), view)

    def _flops(self, view: View, inputs: Mapping[str, Tensor], count: Callable[[], int]) -> int:
        """Counting slows the tower, so it is done once for each layout of images, and cached like the features."""
        layout = [part.shape if "pixel" in name else part.tolist() for name, part in self._pixels(inputs).items()]
        key = view.key(hashlib.sha256(str(layout).encode()).hexdigest()[:24]) + FLOPS_KEY
        if key not in self._known_flops:
            self._known_flops[key] = int(self.vision_cache(key, lambda: torch.full((1, 1, 1), float(count()))))
        return self._known_flops[key]

    def on_device(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: tensor.to(self._model.device, self._model.dtype if tensor.is_floating_point() else None)
            for name, tensor in inputs.items()
        }

    def _pixels(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: inputs[name] for name in self._family.vision_inputs if name in inputs}

    def _digest(self, inputs: Mapping[str, Tensor]) -> str:
        """Views that come to the same pixels share their features."""
        digest = hashlib.sha256()
        for tensor in self._pixels(inputs).values():
            digest.update(str(tensor.shape).encode())
            digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:24]


def _text(states: Tensor, positions: Tensor, late_levels: int) -> Tokens:
    count, width = states.shape
    return Tokens(
        states=states,
        order=torch.arange(count),
        positions=positions,
        image=torch.full((count,), -1),
        cell=torch.full((count, 2), torch.nan),
        late=states.new_zeros(count, late_levels, width),
        frozen=torch.zeros(count, dtype=torch.bool),
    )
