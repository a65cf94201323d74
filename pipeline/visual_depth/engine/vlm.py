"""A loaded vision-language model, and what can be asked of it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from visual_depth.engine.attention import IMPLEMENTATION
from visual_depth.engine.chunks import halving
from visual_depth.engine.decoder import Decoder
from visual_depth.engine.encoder import Encoder, Prompt
from visual_depth.engine.packing import pack_linear_layers
from visual_depth.engine.prefill import run_trunk, state_stack
from visual_depth.engine.strategies import Greedy, Parts, Strategy
from visual_depth.engine.sweep import Sweep
from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.spec.variants import Variant


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]
    """Without the end token."""
    first_logits: Tensor = field(repr=False, compare=False)
    parts: Parts = field(repr=False, compare=False)


@dataclass(frozen=True)
class States:
    """The prompt's residual stream, each [layers + 1, tokens, width]. The last state is before the final norm."""

    image: Tensor
    text: Tensor


class VLM:
    """Made by `load_model`. `sweep`, `states`, `layers`, `model` and `processor` are its public part."""

    def __init__(
        self, model: Any, processor: Any, family: Family, image_options: Mapping[str, Any], budget: int | None
    ) -> None:
        self.model = model.eval().requires_grad_(False)
        self.processor = processor
        self.budget = budget
        self.decoder = Decoder(model, family)
        self.encoder = Encoder(model, processor, image_options, family, self.decoder)
        self.layers = len(self.decoder.layers)
        self.signature = _signature(model)
        # Set while an adapter is attached: it was trained for this variant and serves no other.
        self.only_variant: Variant | None = None
        ends = model.generation_config.eos_token_id
        ends = processor.tokenizer.eos_token_id if ends is None else ends
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends)
        self.decoder.module.set_attn_implementation(IMPLEMENTATION)
        pack_linear_layers(model)

    def sweep(
        self,
        images: Sequence[Image],
        prompt: str,
        variants: Sequence[Variant],
        max_new_tokens: int = 32,
        *,
        donor: Sequence[Image] = (),
    ) -> list[Output]:
        """Each variant's greedy reply, in order. `donor` images serve the `wrong_donor` control."""
        variants = list(variants)
        self._check(variants)
        encoded = self.encoder(images, prompt)
        other = self.encode_donor(encoded, images, donor, prompt) if donor else None
        return [outputs[0] for outputs in self.generate([encoded], variants, [Greedy(max_new_tokens)], other)[0]]

    @torch.inference_mode()
    def states(self, images: Sequence[Image], prompt: str) -> States:
        encoded = self.encoder(images, prompt)
        stack = state_stack(run_trunk(self.decoder, [encoded], set(range(self.layers + 1))).passes[0])
        return States(stack[:, encoded.is_image], stack[:, ~encoded.is_image])

    @torch.inference_mode()
    def generate(
        self,
        prompts: Sequence[Prompt],
        variants: Sequence[Variant],
        strategies: Sequence[Strategy],
        donor: Prompt | None = None,
    ) -> list[list[list[Output]]]:
        """For each prompt, for each variant, for each strategy. `donor` belongs to the first prompt."""
        self._check(variants)
        if any(strategy.max_steps < 1 for strategy in strategies):
            raise InputError("max_new_tokens is at least 1")
        if not variants:
            return [[] for _ in prompts]
        sweep = Sweep(self.decoder, variants, strategies, self.end_tokens, self.budget, donor)
        return [
            [[self._output(reply, swept.first_logits) for reply in swept.replies] for swept in by_variant]
            for by_variant in halving(sweep, prompts)
        ]

    def encode_donor(
        self, own: Prompt, images: Sequence[Image], donor: Sequence[Image], text: str, reply: str = ""
    ) -> Prompt:
        """`own` prompt with other images, resized where its tokens would not line up otherwise."""
        others = [donor[index % len(donor)] for index in range(len(images))]
        prompt = self.encoder(others, text, reply)
        if torch.equal(prompt.is_image, own.is_image) and torch.equal(prompt.positions, own.positions):
            return prompt
        resized = [other.resize(image.size) for other, image in zip(others, images, strict=True)]
        return self.encoder(resized, text, reply)

    def text_of(self, token_ids: list[int]) -> str:
        return self.processor.tokenizer.decode(token_ids, skip_special_tokens=True).strip()

    def _output(self, parts: Parts, first_logits: Tensor) -> Output:
        token_ids = [token for part in parts for token in part]
        return Output(self.text_of(token_ids), token_ids, first_logits, parts)

    def _check(self, variants: Sequence[Variant]) -> None:
        for variant in variants:
            if not isinstance(variant, Variant):
                raise InputError(f"{variant!r} is not a variant such as Cut(12)")
            if variant.depth not in range(self.layers + 1):
                raise InputError(f"{variant} is outside this model's depth of 0..{self.layers} layers")
            if self.only_variant not in (None, variant):
                raise InputError(f"the attached adapter was trained for {self.only_variant}, not for {variant}")


def _signature(model: Any) -> str:
    """Tells models apart by a sample of every weight, wherever they are stored and at any precision."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        sample = weight.flatten()[:: max(1, weight.numel() // 64)]
        digest.update(sample.sign().to("cpu", torch.int8).numpy().tobytes())
    return digest.hexdigest()[:20]
