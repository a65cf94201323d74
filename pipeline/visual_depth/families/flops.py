"""What the decoder costs, in floating-point operations and cached bytes."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import cache
from operator import add
from statistics import fmean
from typing import Any, Self

from visual_depth.errors import InputError
from visual_depth.families.mixed_layers import MIXED_LAYERS, Layer

# For its backward pass, LoRA keeps about this many states' worth of values in each layer, as measured on SmolVLM.
TRAINING_STATES = 50


@dataclass(frozen=True)
class Bill:
    """What can be seen of a reply's cost from outside the model."""

    prompt_tokens: int
    output_tokens: int
    ran: str
    """A digest of whatever else the cost depends on: a server's weights, or the shapes of a local model's inputs."""
    server: str | None = None
    cached_tokens: int | None = None
    """How many of the prompt's tokens came from the server's cache."""


@dataclass(frozen=True)
class Trace:
    """The work of one reply's prefill, layer by layer, from which its costs follow."""

    keys: list[int]
    """For each layer, the number of tokens that were present."""
    queries: list[int]
    """For each layer, the number of present tokens that were not frozen."""
    images: list[int] = field(default_factory=list)
    """For each layer, the number of image tokens that were present."""
    vision_flops: int = 0
    """The FLOPs of the tower and the projector, even if their output came from a cache."""
    scoring_flops: int = 0
    """The FLOPs of the method's own products."""
    earlier: "Trace | None" = None
    """The trace of a cascade's first pass, if this is its second."""
    bill: "Bill | None" = None
    """The token counts that stand in for the layers, where those are out of reach."""
    decoder: str | None = None
    """The shape of the decoder that ran, as `DecoderShape.to_json` gives it, if it was not base's."""
    value_bytes: int | None = None
    """The size of a cached value, if the pass ran on other weights than base's."""

    @property
    def bills(self) -> list[Bill]:
        """The bill of each of the reply's passes, in order."""
        return [each.bill for each in (self.earlier, self) if each and each.bill]

    def cut_at(self, layer: int) -> Self:
        """Returns base's trace as it would be if the image tokens left after `layer` layers."""
        images = self.images[:layer] + [0] * (len(self.images) - layer)
        keys = [count - before + after for count, before, after in zip(self.keys, self.images, images, strict=True)]
        return replace(self, keys=keys, queries=keys, images=images)

    def to_json(self) -> str:
        return json.dumps(
            asdict(self, dict_factory=lambda items: {key: each for key, each in items if each is not None})
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        return json.loads(text, object_hook=lambda fields: (cls if "keys" in fields else Bill)(**fields))


@dataclass(frozen=True)
class Flops:
    prefill: int
    decode: int


@dataclass(frozen=True)
class ReplyFlops(Flops):
    vision: int
    scoring: int

    @property
    def total(self) -> int:
        return self.vision + self.scoring + self.prefill + self.decode


@dataclass(frozen=True)
class DecoderShape:
    """The sizes of a decoder, from which its FLOPs and its KV cache follow."""

    layers: int
    width: int
    intermediate: int
    query_width: int
    key_width: int
    vocabulary: int
    # For each layer, the weights that a token meets in its MLP, and its window.
    mlp_weights: tuple[int, ...]
    windows: tuple[int | None, ...]

    @classmethod
    def of(cls, config: Any) -> "DecoderShape":
        if mixed := MIXED_LAYERS.get(getattr(config, "model_type", "")):
            return MixedShape.of_layers(config, [mixed(config, layer) for layer in range(config.num_hidden_layers)])
        heads = config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        layers = range(config.num_hidden_layers)
        return cls(
            layers=len(layers),
            width=config.hidden_size,
            intermediate=config.intermediate_size,
            query_width=heads * head_width,
            key_width=(getattr(config, "num_key_value_heads", None) or heads) * head_width,
            vocabulary=config.vocab_size,
            mlp_weights=tuple(_mlp_weights(config, layer) for layer in layers),
            windows=tuple(window_of(config, layer) for layer in layers),
        )

    def to_json(self) -> str:
        """Returns the shape as a trace holds it, so that a stored reply's cost can be counted without its model."""
        return json.dumps(asdict(self), separators=(",", ":"))

    def that_ran(self, trace: Trace) -> "DecoderShape":
        """Returns the shape of the decoder that ran a pass: this one, unless the trace names another."""
        return _shape_from_json(trace.decoder) if trace.decoder else self

    def layer_flops(self, queries: int, keys: int, layer: int) -> int:
        """Counts one pass of `layer`, which is numbered from 0. Masked keys count, as a kernel scores them too."""
        weights = 2 * self.width * (self.query_width + self.key_width) + self.mlp_weights[layer]
        return 2 * queries * weights + 4 * queries * keys * self.query_width

    def prefill_flops(self, queries: int, keys: int, layer: int) -> int:
        """Counts a layer's prefill, in which a frozen token costs only its key and its value."""
        return self.layer_flops(queries, keys, layer) + (keys - queries) * 4 * self.width * self.key_width

    def step_flops(self, keys: int, layer: int) -> int:
        """Counts one decoding step of `layer`, which needs no key from beyond its window."""
        return self.layer_flops(1, min(keys, self.windows[layer] or keys), layer)

    def flops(self, before: int, after: int, depth: int, new_tokens: int) -> Flops:
        """Counts a reply whose prompt has `before` tokens in the first `depth` layers, and `after` in the rest."""
        counts = [before] * depth + [after] * (self.layers - depth)
        flops = self.reply_flops(Trace(counts, counts), new_tokens)
        return Flops(flops.prefill, flops.decode)

    def reply_flops(self, trace: Trace, new_tokens: int) -> ReplyFlops:
        """Counts all that a greedy reply costs when it runs alone. `new_tokens` includes an end token."""
        shape = self.that_ran(trace)
        prefill = head = 2 * shape.width * shape.vocabulary
        for layer, keys, queries in zip(range(shape.layers), trace.keys, trace.queries, strict=True):
            prefill += shape.prefill_flops(queries, keys, layer)
        decode = sum(
            head + sum(shape.step_flops(keys + step, layer) for layer, keys in enumerate(trace.keys))
            for step in range(1, new_tokens)
        )
        own = prefill, decode, trace.vision_flops, trace.scoring_flops
        earlier = astuple(self.reply_flops(trace.earlier, new_tokens)) if trace.earlier else (0, 0, 0, 0)
        return ReplyFlops(*map(add, own, earlier))

    def cached_values(self, tokens: Sequence[int]) -> int:
        """Returns how many numbers the keys and values hold, from each layer's number of `tokens`."""
        return 2 * self.key_width * sum(tokens)

    def costs(self, trace: Trace, new_tokens: int, value_bytes: int) -> dict[str, float]:
        """Returns a reply's FLOPs, image tokens and cached bytes, by the columns of `Backend.costs`."""
        flops, passes = self.reply_flops(trace, new_tokens), [trace, *filter(None, [trace.earlier])]
        return {f"{part}_gflops": count / 1e9 for part, count in vars(flops).items()} | {
            "gflops": flops.total / 1e9,
            "mean_image_tokens": sum(fmean(each.images) for each in passes),
            "cache_bytes": max(
                (each.value_bytes or value_bytes) * self.that_ran(each).cached_values(each.keys) for each in passes
            ),
        }

    def share_at_equal_cost(self, image_tokens: int, text_tokens: int, cut: int, depth: int) -> float:
        """Returns the share of image tokens to keep after `depth` layers whose prefill costs most nearly the cut's."""
        tokens = image_tokens + text_tokens
        budget = self.flops(tokens, text_tokens, cut, 1).prefill

        def excess(kept: int) -> int:
            return self.flops(tokens, text_tokens + kept, depth, 1).prefill - budget

        enough = bisect_left(range(image_tokens), 0, key=excess)
        return min(max(enough - 1, 0), enough, key=lambda kept: abs(excess(kept))) / max(image_tokens, 1)


@dataclass(frozen=True)
class MixedShape(DecoderShape):
    """The sizes of a decoder whose layers differ in their attention."""

    each: tuple[Layer, ...]

    @classmethod
    def of_layers(cls, config: Any, each: list[Layer]) -> Self:
        query_width, key_width = (max(widths) for widths in zip(*(layer[1:3] for layer in each), strict=True))
        sizes = (config.hidden_size, getattr(config, "intermediate_size", 0), query_width, key_width, config.vocab_size)
        return cls(len(each), *sizes, (), tuple(window_of(config, layer) for layer in range(len(each))), tuple(each))

    def layer_flops(self, queries: int, keys: int, layer: int) -> int:
        own = self.each[layer]
        return 2 * queries * (own.weights + own.input_weights) + 4 * queries * keys * own.query_width

    def prefill_flops(self, queries: int, keys: int, layer: int) -> int:
        """Counts a layer's prefill. Under `generate`, one that borrows its keys runs only the prompt's last token."""
        ran = 1 if (own := self.each[layer]).borrows_keys else queries
        return self.layer_flops(ran, keys, layer) + 2 * (queries - ran) * own.input_weights

    def cached_values(self, tokens: Sequence[int]) -> int:
        return sum(2 * layer.key_width * count for layer, count in zip(self.each, tokens, strict=True))


@cache
def _shape_from_json(text: str) -> DecoderShape:
    fields: dict[str, Any] = {
        name: tuple(each) if isinstance(each, list) else each for name, each in json.loads(text).items()
    }
    if layers := fields.pop("each", None):
        return MixedShape(**fields, each=tuple(Layer(*layer) for layer in layers))
    return DecoderShape(**fields)


def _mlp_weights(config: Any, layer: int) -> int:
    """Counts the weights that a token meets in a gated MLP, or in the router and the experts that it picks."""
    experts = getattr(config, "num_experts", 0)
    if not experts or layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step:
        return 3 * config.hidden_size * config.intermediate_size
    return config.hidden_size * (experts + 3 * config.num_experts_per_tok * config.moe_intermediate_size)


def decoder_flops(
    text_config: Any, image_tokens: int, text_tokens: int, new_tokens: int = 1, cut: int | None = None
) -> Flops:
    """Returns the `prefill` and `decode` FLOPs of one reply under `Cut(cut)`, or uncut, for a transformers config.

    A multiply-add is 2 FLOPs, attention counts in full, and prefill yields the first new token. Only the
    experts that a token is routed to count, and in decoding only the keys within a layer's window.
    """
    shape = DecoderShape.of(text_config)
    cut = shape.layers if cut is None else cut
    if not 0 <= cut <= shape.layers:
        raise InputError(f"cut {cut} is outside this model's 0..{shape.layers}")
    if min(image_tokens, text_tokens) < 0 or new_tokens < 1:
        raise InputError("token counts cannot be negative, and new_tokens is at least 1")
    return shape.flops(image_tokens + text_tokens, text_tokens, cut, new_tokens)


def window_of(config: Any, layer: int) -> int | None:
    """Returns how many tokens a query of `layer`, numbered from 0, can see with itself, or None if it sees them all."""
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not kinds or kinds[layer] == "sliding_attention" else None
