"""A loaded model, taken apart into the pieces that a request passes through."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from visual_depth.backends.engine.attention import IMPLEMENTATION
from visual_depth.backends.engine.chat import Chat
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.encoder import Encoder, Prompt
from visual_depth.backends.engine.weights import pack_for_cpu, some_signs
from visual_depth.backends.engine.writers import Writers
from visual_depth.families.family import Family
from visual_depth.requests import Turn


class Engine:
    """`chat` makes a turn the model's inputs, `encoder` makes those a prompt, and `decoder` and `writers` reply."""

    def __init__(
        self, model: Any, processor: Any, family: Family, image_options: Mapping[str, Any], budget: int | None
    ) -> None:
        self.model = model.eval().requires_grad_(False)
        self.processor = processor
        self.family = family
        self.budget = budget
        self.on_progress: Callable[[float], object] = lambda done: None
        """Is told of each reply, or part of one, and of each round of timing."""
        self.decoder = Decoder(model, family)
        self.chat = Chat(processor, image_options, family, self.decoder.module.config.max_position_embeddings)
        self.encoder = Encoder(model, processor, family, self.decoder)
        self.layers = len(self.decoder.layers)
        self.signature = _signature(model)
        ends = model.generation_config.eos_token_id
        ends = processor.tokenizer.eos_token_id if ends is None else ends
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends)
        self.decoder.module.set_attn_implementation(IMPLEMENTATION)
        pack_for_cpu(model)

    def encode(self, turn: Turn) -> Prompt:
        return self.encoder(self.chat(turn))

    @property
    def writers(self) -> Writers:
        return Writers(self.processor.tokenizer, self.end_tokens)

    def text_of(self, token_ids: list[int]) -> str:
        return self.processor.tokenizer.decode(token_ids, skip_special_tokens=True).strip()


def _signature(model: Any) -> str:
    """Tells models apart by a sample of every weight, wherever they are stored and in any dtype."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(some_signs(weight, 64).to("cpu", torch.int8).numpy().tobytes())
    return digest.hexdigest()[:20]
