"""The interface of a loaded model, for users and for the core, which takes it as a backend."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from PIL.Image import Image
from torch import Tensor

from visual_depth.backends.engine.decoder import Float32Decoder
from visual_depth.backends.engine.engine import Engine
from visual_depth.backends.engine.generate import generate, replies_to
from visual_depth.backends.engine.states import base_states
from visual_depth.families.flops import Trace
from visual_depth.methods.shortv import ShortV, ranked_layers
from visual_depth.requests import Greedy, Reply, Request, States, Turn


class VLM(Engine):
    """A loaded model, as `load_model` returns it.

    `layers` is the depth of its decoder. `model` and `processor` are the transformers objects.
    """

    def layer_order(self, training_examples: Sequence[tuple[Sequence[Image], str]]) -> tuple[int, ...]:
        """Returns the `order` that `ShortV` needs, from (images, prompt) pairs that you will not evaluate on."""
        turns = [Turn(tuple(images), prompt) for images, prompt in training_examples if images]
        asked = [(layer, turn) for turn in turns for layer in range(1, self.layers + 1)]
        replies = replies_to(self, [Request(turn, ShortV(1, (layer,)), Greedy(1), turn) for layer, turn in asked])
        divergences = (reply.first_token_kl or 0.0 for reply in replies)
        return ranked_layers(zip((layer for layer, _ in asked), divergences, strict=True))

    def states(self, images: Sequence[Image], prompt: str) -> States[Tensor]:
        """Returns every state of the prompt, as `image` and `text`. Each has the shape [layers + 1, tokens, width]."""
        return self.states_of(Turn(tuple(images), prompt))

    @torch.inference_mode()
    def states_of(self, turn: Turn) -> States[Tensor]:
        prompt, every = self.encode(turn), range(self.layers + 1)
        decoder = self.decoder if self.decoder.dtype == self.model.dtype else Float32Decoder(self.model, self.family)
        (states,) = base_states(decoder, [(prompt, every)])
        stack, is_image = torch.stack([states[state].cpu() for state in every]), prompt.tokens.is_image
        return States(stack[:, is_image], stack[:, ~is_image])

    def answer_itself(self, requests: Sequence[Request], keep_logits: bool) -> Iterator[dict[Request, Reply]]:
        return generate(self, requests, keep_logits)

    def costs(self, trace: Trace, new_tokens: int) -> Mapping[str, float]:
        return self.decoder.shape.costs(trace, new_tokens, self.model.dtype.itemsize)
