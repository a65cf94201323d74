"""From a turn to the tokens that the decoder reads."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from visual_depth.engine.attention import without_cudnn
from visual_depth.engine.decoder import Decoder
from visual_depth.engine.finite import check_finite
from visual_depth.families.family import Family
from visual_depth.methods.tokens import Tokens

# (key, compute) -> features of [main and late, image tokens, width]
VisionCache = Callable[[str, Callable[[], Tensor]], Tensor]


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: Tokens
    donor_states: Mapping[int, Tensor] = field(default_factory=dict)
    taught: int = 0
    """In training, how many of the tokens are a reply that follows the prompt."""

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
        """With a reply's embeddings fed in whole."""
        count, own = torch.arange(len(reply)), self.tokens
        positions = self.next_position + count[:, None].expand(-1, own.positions.shape[1])
        more = _text(reply, positions, own.late.shape[1]).replace(order=len(own) + count)
        return replace(self, tokens=Tokens.joined([own, more]), taught=len(reply))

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

    @torch.inference_mode()
    def __call__(self, inputs: Mapping[str, Tensor]) -> Prompt:
        token_ids = inputs["input_ids"][0]
        is_image = token_ids == self._model.config.image_token_id
        # In some vocabularies the placeholder has no embedding.
        states = self._decoder.embed(token_ids.masked_fill(is_image, 0))
        positions = self._family.positions(self._model, inputs)
        if not is_image.any():
            return Prompt(_text(states, positions, 0))
        features = self.vision_cache(self._vision_key(inputs), lambda: self.see(inputs)).to(states)
        tokens = _text(states, positions, len(features) - 1)
        tokens.states[is_image], tokens.late[is_image] = features[0], features[1:].transpose(0, 1)
        tokens.image[is_image], tokens.cell[is_image] = self._family.cells(self._model, inputs)
        return Prompt(tokens)

    def see(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Runs the vision tower."""
        with without_cudnn():
            main, late = self._family.see(self._model, self.on_device(self._pixels(inputs)))
        features = torch.stack([main, *(level.to(main.device) for level in late)])
        check_finite(features, "the image features")
        return features

    def on_device(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: tensor.to(self._model.device, self._model.dtype if tensor.is_floating_point() else None)
            for name, tensor in inputs.items()
        }

    def _pixels(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: inputs[name] for name in self._family.vision_inputs if name in inputs}

    def _vision_key(self, inputs: Mapping[str, Tensor]) -> str:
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
