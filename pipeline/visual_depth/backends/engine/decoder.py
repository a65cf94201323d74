"""A model's stock language decoder, split into its parts so that we can run the loop over its layers."""

from contextlib import nullcontext, suppress
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from visual_depth.backends.engine.attention import Attend
from visual_depth.backends.engine.tuning import residual_dtype, tuned
from visual_depth.families.family import Family
from visual_depth.families.flops import DecoderShape

Rotary = tuple[Tensor, Tensor]


class Projections(NamedTuple):
    """What a layer hands to attention, normed and rotated. Each tensor is [rows, heads, tokens, head width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float


class _Projected(Exception):
    """An exception that ends a layer's forward pass at its attention."""


class Decoder:
    def __init__(self, model: Any, family: Family) -> None:
        self.module = family.decoder(model)
        config = self.module.config
        self.shape = DecoderShape.of(config)
        self.layers = list(self.module.layers)
        self.layer_types: list[str] = getattr(config, "layer_types", None) or [""] * len(self.layers)
        self.windows = self.shape.windows
        self.images_attend_both_ways = family.images_attend_both_ways
        self.embedding = self.module.get_input_embeddings()
        self.head = model.get_output_embeddings()
        self.dtype = residual_dtype(model)
        """The dtype of the decoder's states, attention and logits."""
        self._family = family

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding(token_ids.to(self.embedding.weight.device)).to(self.dtype)

    def rotary(self, layer: int, hidden: Tensor, positions: Tensor) -> Rotary:
        """Returns a layer's rotary embedding for `positions` of [rows, tokens, axes]."""
        return self._family.rotary(self.module, layer, hidden, positions.to(hidden.device))

    def run_layer(self, layer: int, hidden: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        """Runs one layer, which turns state `layer` into state `layer + 1`."""
        with tuned():
            return self.layers[layer](hidden, position_embeddings=rotary, attend=attend)

    def project(self, layer: int, hidden: Tensor, positions: Tensor, queries: bool) -> Projections:
        """Runs a layer up to its attention, for one row of tokens. Unless `queries` are wanted, zeros stand in.

        The stock layer does the work, since families differ in their norms and their rotation.
        """
        found = []

        def stop(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            found.append(Projections(query, key, value, scale))
            raise _Projected

        def zeros(rows: Tensor) -> Tensor:
            return rows.new_zeros(*rows.shape[:-1], self.shape.query_width)

        skipping = nullcontext() if queries else patch.object(self.layers[layer].self_attn.q_proj, "forward", zeros)
        with skipping, suppress(_Projected):
            self.run_layer(layer, hidden[None], self.rotary(layer, hidden[None], positions[None]), stop)
        return found[0]

    def logits(self, last_state: Tensor) -> Tensor:
        with tuned():
            return self.head(self.module.norm(last_state))


class Float32Decoder(Decoder):
    """A decoder in bfloat16 on a CPU, whose layers compute in float32 all the same, each widened while it runs.

    The attention sink's few huge values are rounded alike in every sample, which would bias the text's entropy by 2%.
    """

    def run_layer(self, layer: int, hidden: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        module = self.layers[layer]
        widened = {name: each.float() for name, each in module.named_parameters() if each.dtype == torch.bfloat16}
        return torch.func.functional_call(module, widened, (hidden,), {"position_embeddings": rotary, "attend": attend})
