"""What can be asked of a loaded model: by a user, and by the core, whose first backend it is."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from visual_depth.backends.backend import Timing
from visual_depth.backends.engine.engine import Engine
from visual_depth.backends.engine.generate import generate, replies_to
from visual_depth.backends.engine.meter import measure
from visual_depth.backends.engine.states import base_states
from visual_depth.families.family import Family
from visual_depth.families.flops import ReplyFlops, Trace
from visual_depth.methods.baselines import Resolution
from visual_depth.methods.method import Method
from visual_depth.methods.shortv import ShortV, ranked_layers
from visual_depth.requests import Greedy, Reply, Request, Turn
from visual_depth.store.identity import Identity, pinned


@dataclass(frozen=True)
class States:
    """The prompt's residual stream, each [layers + 1, tokens, width]. The last state is before the final norm."""

    image: Tensor
    text: Tensor


class VLM(Engine):
    """A loaded model, as `load_model` returns it.

    `layers` is the depth of its decoder. `model` and `processor` are the transformers objects.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        family: Family,
        image_options: Mapping[str, Any],
        budget: int | None,
        *,
        origin: Mapping[str, Any] = {},
        options: Mapping[str, Any] = {},
    ) -> None:
        """`origin` says where the weights came from, and `options` how they and the processor were loaded."""
        super().__init__(model, processor, family, image_options, budget)
        self.origin, self.options = origin, options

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

        A reply has `text`, which is stripped, `token_ids`, without the end token, and its `log_probability`. `donor` is
        the other images that the control `wrong_donor` needs.
        """
        turn, greedy = Turn(tuple(images), prompt, donor=tuple(donor)), Greedy(max_new_tokens)
        return replies_to(self, [Request(turn, method, greedy) for method in variants], keep_logits=True)

    def layer_order(self, training_examples: Sequence[tuple[Sequence[Image], str]]) -> tuple[int, ...]:
        """Returns the `order` that `ShortV` needs, from (images, prompt) pairs that you will not evaluate on."""
        turns = [Turn(tuple(images), prompt) for images, prompt in training_examples if images]
        asked = [(layer, turn) for turn in turns for layer in range(1, self.layers + 1)]
        replies = replies_to(self, [Request(turn, ShortV(1, (layer,)), Greedy(1), turn) for layer, turn in asked])
        divergences = (reply.first_token_kl or 0.0 for reply in replies)
        return ranked_layers(zip((layer for layer, _ in asked), divergences, strict=True))

    def states(self, images: Sequence[Image], prompt: str) -> States:
        """Returns every state of the prompt, as `image` and `text`. Each has the shape [layers + 1, tokens, width]."""
        return self.states_of(Turn(tuple(images), prompt))

    @torch.inference_mode()
    def states_of(self, turn: Turn) -> States:
        prompt, every = self.encode(turn), range(self.layers + 1)
        (states,) = base_states(self.decoder, [(prompt, every)])
        stack, is_image = torch.stack([states[state].cpu() for state in every]), prompt.tokens.is_image
        return States(stack[:, is_image], stack[:, ~is_image])

    @cached_property
    def identity(self) -> Identity:
        return {**pinned(**self.origin), **self.loaded_as, **self.fingerprints}

    @property
    def fingerprints(self) -> Identity:
        return {"signature": self.signature, "inputs": self.chat.fingerprint}

    @property
    def loaded_as(self) -> Identity:
        device = self.model.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        return {**self.options, "dtype": str(self.model.dtype).removeprefix("torch."), "device": name}

    def answer(self, requests: Iterable[Request]) -> Iterator[dict[Request, Reply]]:
        return generate(self, requests)

    def flops(self, trace: Trace, new_tokens: int) -> ReplyFlops:
        return self.decoder.shape.reply_flops(trace, new_tokens)

    def cache_bytes(self, trace: Trace) -> int:
        return 2 * self.decoder.shape.key_width * sum(trace.keys) * self.model.dtype.itemsize

    def is_portable(self, method: Method) -> bool:
        return type(method) is Resolution and self.chat.shrinks_by_fixed_lines(method.scale)

    def time(self, turn: Turn, methods: Iterable[Method]) -> dict[Method, Timing]:
        timings = measure(self, turn, methods)
        self.on_progress(1)
        return timings
