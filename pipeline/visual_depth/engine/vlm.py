"""A loaded vision-language model, and what can be asked of it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from visual_depth.engine.attention import IMPLEMENTATION
from visual_depth.engine.calibration import layer_order
from visual_depth.engine.chat import Chat
from visual_depth.engine.decoder import Decoder
from visual_depth.engine.encoder import Encoder, Prompt
from visual_depth.engine.generate import replies_to
from visual_depth.engine.packing import pack_linear_layers
from visual_depth.engine.quantization import some_signs
from visual_depth.engine.states import base_states
from visual_depth.engine.writers import Writers
from visual_depth.families.family import Family
from visual_depth.methods.method import Method
from visual_depth.spec.requests import Reply, Request, Turn
from visual_depth.spec.strategies import Greedy


@dataclass(frozen=True)
class States:
    """The prompt's residual stream, each [layers + 1, tokens, width]. The last state is before the final norm."""

    image: Tensor
    text: Tensor


class VLM:
    """A loaded model, as `load_model` returns it.

    `layers` is the depth of its decoder. `model` and `processor` are the transformers objects.
    """

    def __init__(
        self, model: Any, processor: Any, family: Family, image_options: Mapping[str, Any], budget: int | None
    ) -> None:
        self.model = model.eval().requires_grad_(False)
        self.processor = processor
        self.family = family
        self.budget = budget
        self.decoder = Decoder(model, family)
        self.chat = Chat(processor, image_options, family, self.decoder.module.config.max_position_embeddings)
        self.encoder = Encoder(model, family, self.decoder)
        self.layers = len(self.decoder.layers)
        self.signature = _signature(model)
        ends = model.generation_config.eos_token_id
        ends = processor.tokenizer.eos_token_id if ends is None else ends
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends)
        self.decoder.module.set_attn_implementation(IMPLEMENTATION)
        pack_linear_layers(model)

    def sweep(
        self,
        images: Sequence[Image],
        prompt: str,
        variants: Sequence[Method],
        max_new_tokens: int = 32,
        *,
        donor: Sequence[Image] = (),
    ) -> list[Reply]:
        """Returns the greedy reply to one user turn under each setting in `variants`, in order.

        A reply has `text`, which is stripped, and `token_ids`, without the end token. `donor` is the other images that
        the control `wrong_donor` needs.
        """
        turn, greedy = Turn(tuple(images), prompt, donor=tuple(donor)), Greedy(max_new_tokens)
        return replies_to(self, [Request(turn, method, greedy) for method in variants], keep_logits=True)

    def layer_order(self, training_examples: Sequence[tuple[Sequence[Image], str]]) -> tuple[int, ...]:
        """Returns the `order` that `ShortV` needs, from (images, prompt) pairs that you will not evaluate on."""
        return layer_order(self, [Turn(tuple(images), prompt) for images, prompt in training_examples])

    def states(self, images: Sequence[Image], prompt: str) -> States:
        """Returns every state of the prompt, as `image` and `text`. Each has the shape [layers + 1, tokens, width]."""
        return self.states_of(Turn(tuple(images), prompt))

    @torch.inference_mode()
    def states_of(self, turn: Turn) -> States:
        prompt, every = self.encode(turn), range(self.layers + 1)
        (states,) = base_states(self.decoder, [(prompt, every)])
        stack, is_image = torch.stack([states[state].cpu() for state in every]), prompt.tokens.is_image
        return States(stack[:, is_image], stack[:, ~is_image])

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
