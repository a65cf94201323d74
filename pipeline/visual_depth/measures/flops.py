"""What the decoder costs, in floating-point operations and cached bytes."""

from dataclasses import dataclass
from typing import Any

from visual_depth.errors import InputError


@dataclass(frozen=True)
class Flops:
    prefill: int
    decode: int


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    width: int
    intermediate: int
    query_width: int
    key_width: int
    vocabulary: int

    @classmethod
    def of(cls, config: Any) -> "DecoderShape":
        heads = config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            intermediate=config.intermediate_size,
            query_width=heads * head_width,
            key_width=(getattr(config, "num_key_value_heads", None) or heads) * head_width,
            vocabulary=config.vocab_size,
        )

    @property
    def layer_weights(self) -> int:
        """Four attention projections and a gated MLP."""
        return self.width * (2 * self.query_width + 2 * self.key_width + 3 * self.intermediate)

    def layer_flops(self, queries: int, keys: int) -> int:
        return 2 * queries * self.layer_weights + 4 * queries * keys * self.query_width

    def flops(self, before: int, after: int, depth: int, new_tokens: int) -> Flops:
        """A prompt that has `before` tokens in the first `depth` layers and `after` tokens in the rest."""
        spans = ((before, depth), (after, self.layers - depth))
        head = 2 * self.width * self.vocabulary
        prefill = head + sum(layers * self.layer_flops(tokens, tokens) for tokens, layers in spans)
        decode = sum(
            head + sum(layers * self.layer_flops(1, tokens + step) for tokens, layers in spans)
            for step in range(1, new_tokens)
        )
        return Flops(prefill, decode)

    def cached_values(self, before: int, after: int, depth: int) -> int:
        """How many numbers the prompt's keys and values hold."""
        return 2 * self.key_width * (before * depth + after * (self.layers - depth))

    def share_at_equal_cost(self, image_tokens: int, text_tokens: int, cut: int, depth: int) -> float:
        """The share of image tokens to keep after `depth` layers whose prefill costs most nearly the cut's."""
        tokens = image_tokens + text_tokens
        budget = self.flops(tokens, text_tokens, cut, 1).prefill
        kept = min(
            range(image_tokens + 1),
            key=lambda kept: abs(self.flops(tokens, text_tokens + kept, depth, 1).prefill - budget),
        )
        return kept / max(image_tokens, 1)


def decoder_flops(
    text_config: Any, image_tokens: int, text_tokens: int, new_tokens: int = 1, cut: int | None = None
) -> Flops:
    """FLOPs of one generation under `Cut(cut)`, or uncut. `text_config` is a transformers config.

    A multiply-add is 2 FLOPs, attention counts in full, and prefill yields the first new token.
    """
    shape = DecoderShape.of(text_config)
    cut = shape.layers if cut is None else cut
    if not 0 <= cut <= shape.layers:
        raise InputError(f"cut {cut} is outside this model's 0..{shape.layers}")
    if min(image_tokens, text_tokens) < 0 or new_tokens < 1:
        raise InputError("token counts cannot be negative, and new_tokens is at least 1")
    return shape.flops(image_tokens + text_tokens, text_tokens, cut, new_tokens)
