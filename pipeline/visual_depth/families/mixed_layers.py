"""What a token costs in each layer of Qwen3.5's and Gemma 4's decoders, in multiply-adds."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Layer(NamedTuple):
    """The sizes of one decoder layer, from which its cost follows."""

    weights: int
    """The multiply-adds of a token that do not grow with the context."""
    query_width: int
    """The width of all query heads together, or 0 for a recurrent layer."""
    key_width: int
    """The width of the keys that the layer caches."""
    input_weights: int = 0
    """The multiply-adds of the layer's own input, which is made before the first layer runs."""
    borrows_keys: bool = False


def qwen3_5(config: Any, layer: int) -> Layer:
    width = config.hidden_size
    if experts := getattr(config, "num_experts", 0):
        inner = config.num_experts_per_tok * config.moe_intermediate_size + config.shared_expert_intermediate_size
        mlp = width * (3 * inner + experts + 1)  # With the router, and the shared expert's gate.
    else:
        mlp = 3 * width * config.intermediate_size
    if config.layer_types[layer] == "full_attention":
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        return Layer(mlp + width * (3 * queries + 2 * keys), queries, keys)  # Each query comes with a gate.
    heads = config.linear_num_value_heads
    keys, values = config.linear_num_key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    convolution = config.linear_conv_kernel_dim * (2 * keys + values)
    recurrence = 3 * values * config.linear_key_head_dim
    return Layer(mlp + width * (2 * keys + 3 * values + 2 * heads) + convolution + recurrence, 0, 0)


def gemma4(config: Any, layer: int) -> Layer:
    width, own = config.hidden_size, config.per_layer_config[layer]
    borrows = layer >= config.num_hidden_layers - config.num_kv_shared_layers
    queries, keys = config.num_attention_heads * own.head_dim, own.num_key_value_heads * own.head_dim * (not borrows)
    values = 0 if config.attention_k_eq_v and config.layer_types[layer] == "full_attention" else keys
    mlp = 3 * config.intermediate_size * (2 if borrows and config.use_double_wide_mlp else 1)
    if config.enable_moe_block:
        mlp += config.num_experts + 3 * config.top_k_experts * config.moe_intermediate_size
    inputs = width * (config.hidden_size_per_layer_input or 0)
    return Layer(width * (2 * queries + keys + values + mlp) + 2 * inputs, queries, keys, inputs, borrows)


MIXED_LAYERS: dict[str, Callable[[Any, int], Layer]] = {
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5,
    "gemma4_text": gemma4,
}
