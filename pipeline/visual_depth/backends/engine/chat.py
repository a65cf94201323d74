"""From a turn to what the stock model would be called with. It needs the processor, and no weights."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from visual_depth.backends.engine.guard import guarded_pictures
from visual_depth.backends.engine.processing import process
from visual_depth.data.images import open_image, upright_rgb
from visual_depth.errors import InputError
from visual_depth.families.family import Family, Pictures
from visual_depth.methods.method import ImageStep
from visual_depth.requests import Turn

Inputs = dict[str, Tensor]


class Chat:
    def __init__(self, processor: Any, image_options: Mapping[str, Any], family: Family, context: int) -> None:
        self._processor = processor
        self._image_options = image_options
        self._family = family
        self.context = context
        special = [token.content for token in processor.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [*special, str(processor.image_token)])))

    def __call__(self, turn: Turn, image_steps: Sequence[ImageStep] = (), new_tokens: int = 1) -> Inputs:
        pictures = Pictures([_opened(image) for image in turn.images], self._image_options)
        for step in image_steps if turn.images else ():
            pictures = guarded_pictures(step, pictures, self._family, self._processor)
        processor = copy(self._processor)
        vars(processor).update(pictures.attributes)
        inputs = process(processor, self.text(turn), pictures.images, pictures.options)
        if (tokens := inputs["input_ids"].shape[1]) + new_tokens - 1 > self.context:
            raise InputError(
                f"{turn.name or 'the prompt'} has {tokens:,} tokens with its images, and up to {new_tokens:,} follow; "
                f"the model takes {self.context:,}"
            )
        return inputs

    def text(self, turn: Turn) -> str:
        """The turn in the model's chat template, with one placeholder for each image."""
        content = [*({"type": "image"} for _ in turn.images), self._as_text(turn.text)]
        system = [{"role": "system", "content": [self._as_text(turn.system)]}] if turn.system else []
        messages = [*system, {"role": "user", "content": content}]
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        if turn.system and self._as_text(turn.system)["text"].strip() not in text:
            raise InputError("this model's chat template drops a system prompt: put its words in `template` instead")
        if turn.reply_start:
            text += turn.reply_start if text[-1].isspace() else f" {turn.reply_start}"
        return text

    def with_donor(self, turn: Turn, own: Inputs, image_steps: Sequence[ImageStep] = ()) -> Inputs:
        """The turn with its donor's images, resized where their tokens would not line up with its `own`."""
        others = tuple(_opened(turn.donor[index % len(turn.donor)]) for index in range(len(turn.images)))
        inputs = self(replace(turn, images=others), image_steps)
        layout = own.keys() & {"input_ids", "image_grid_thw"}
        if all(torch.equal(inputs[name], own[name]) for name in layout):
            return inputs
        resized = (other.resize(_opened(image).size) for other, image in zip(others, turn.images, strict=True))
        return self(replace(turn, images=tuple(resized)), image_steps)

    def _as_text(self, text: str) -> dict[str, str]:
        # A zero-width space keeps a literal "<image>" in the user's text from acting as a control token.
        return {"type": "text", "text": self._special.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)}


def _opened(image: bytes | Image) -> Image:
    if not isinstance(image, bytes | Image):
        raise InputError(f"an image is a PIL image, not {type(image).__name__}")
    return open_image(image) if isinstance(image, bytes) else upright_rgb(image)
