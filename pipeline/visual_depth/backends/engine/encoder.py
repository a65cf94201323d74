"""From a turn to the tokens that the decoder reads."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.tower import TowerAttention, TowerPass
from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.methods.method import STOCK_VIEW, View
from visual_depth.methods.tokens import Tokens

# (key, compute) -> a tensor of three dimensions, such as features of [main and late, image tokens, width]
VisionCache = Callable[[str, Callable[[], Tensor]], Tensor]
FLOPS_KEY = "-flops"  # Ends the key of a count, which is cached as the features are.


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
    def __call__(self, inputs: Mapping[str, Tensor], view: View = STOCK_VIEW) -> Prompt:
        """`inputs` have had the view's image steps. If it is watched, the prompt holds the tower's attention."""
        token_ids = inputs["input_ids"][0]
        is_image = token_ids == self._model.config.image_token_id
        # In some vocabularies the placeholder has no embedding.
        states = self._decoder.embed(token_ids.masked_fill(is_image, 0))
        positions = self._family.positions(self._model, inputs)
        opening = tuple(token_ids[is_image.cumsum(0) == 0][: len(token_ids) - 1].tolist())
        if not is_image.any():
            return Prompt(_text(states, positions, 0), opening)
        tower, key = self._tower(inputs, view), self._vision_key(inputs)
        vision_flops = self._flops("features", inputs, tower.features_flops)
        features = self.vision_cache(key, lambda: tower.features).to(states)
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
            return Prompt(tokens, opening, vision_flops=vision_flops)
        flops = self._flops("attention", inputs, tower.attention_flops)
        (attention,) = self.vision_cache(f"{key}-attention", lambda: tower.attention).to(states.device)
        rows = attention.new_zeros(len(tokens), attention.shape[1])
        rows[is_image] = attention
        noted = TowerAttention(rows[:, 0], rows[:, 1:], flops)
        return Prompt(tokens, opening, vision_flops=vision_flops, tower_attention=noted)

    def see(self, inputs: Mapping[str, Tensor], view: View = STOCK_VIEW) -> Tensor:
        """Runs the vision tower, past any cache."""
        tower = self._tower(inputs, view)
        if view.watched:
            _ = tower.attention
        return tower.features

    def _tower(self, inputs: Mapping[str, Tensor], view: View) -> TowerPass:
        return TowerPass(self._model, self._family, cache(lambda: self.on_device(self._pixels(inputs))), view)

    def _flops(self, of: str, inputs: Mapping[str, Tensor], count: Callable[[], int]) -> int:
        """Counting slows the tower, so it is done once for each layout of images, and cached like the features."""
        layout = [part.shape if "pixel" in name else part.tolist() for name, part in self._pixels(inputs).items()]
        key = f"{hashlib.sha256(str(layout).encode()).hexdigest()[:24]}-{of}{FLOPS_KEY}"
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

    def _vision_key(self, inputs: Mapping[str, Tensor]) -> str:
        """A view's image steps show in the pixels, so views that come to the same pixels share their features."""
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
