"""From images and text to the embeddings that the decoder reads."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from visual_depth.engine.decoder import Decoder
from visual_depth.errors import InputError
from visual_depth.families.family import Family

# (key, compute) -> features
VisionCache = Callable[[str, Callable[[], Tensor]], Tensor]


@dataclass(frozen=True)
class Prompt:
    embeddings: Tensor  # [tokens, width]
    positions: Tensor  # [tokens, axes]
    is_image: Tensor  # [tokens]

    @property
    def image_tokens(self) -> int:
        return int(self.is_image.sum())

    @property
    def text_tokens(self) -> int:
        return len(self.is_image) - self.image_tokens

    @property
    def next_position(self) -> int:
        return int(self.positions.max()) + 1


class Encoder:
    def __init__(
        self, model: Any, processor: Any, image_options: Mapping[str, Any], family: Family, decoder: Decoder
    ) -> None:
        self.vision_cache: VisionCache = lambda key, compute: compute()
        self._model = model
        self._processor = processor
        self._image_options = image_options
        self._family = family
        self._decoder = decoder
        tokenizer = processor.tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [*special, str(processor.image_token)])))

    def __call__(self, images: Sequence[Image], text: str, reply: str = "") -> Prompt:
        """One user turn, the images and then the text, and the start of the model's `reply`."""
        return self.embed(self.process(images, text, reply))

    def process(self, images: Sequence[Image], text: str, reply: str = "") -> dict[str, Tensor]:
        """What the stock model would be called with."""
        # A zero-width space keeps a literal "<image>" in the user's text from acting as a control token.
        text = self._special.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        chat = self._processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        if reply:
            chat += reply if chat[-1].isspace() else f" {reply}"
        start = self._processor.tokenizer.bos_token
        inputs = self._processor(
            text=[chat],
            images=[list(images)] if images else None,
            add_special_tokens=not (start and chat.startswith(start)),
            return_tensors="pt",
            **self._image_options,
        )
        tokens, limit = inputs["input_ids"].shape[1], self._decoder.module.config.max_position_embeddings
        if tokens > limit:
            raise InputError(f"the prompt has {tokens:,} tokens with its images; the model takes {limit:,}")
        return dict(inputs)

    @torch.inference_mode()
    def embed(self, inputs: Mapping[str, Tensor]) -> Prompt:
        token_ids = inputs["input_ids"][0]
        is_image = token_ids == self._model.config.image_token_id
        embeddings = self._decoder.embed(token_ids)
        if is_image.any():
            features = self.vision_cache(self._vision_key(inputs), lambda: self.see(inputs))
            embeddings[is_image.to(embeddings.device)] = features.to(embeddings)
        return Prompt(embeddings, self._family.positions(self._model, inputs), is_image)

    def see(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Runs the vision tower: [image tokens, width]."""
        features = self._family.image_features(self._model, self.on_device(self._pixels(inputs)))
        return torch.cat([part.flatten(end_dim=-2) for part in features])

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
