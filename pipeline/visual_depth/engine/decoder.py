"""A model's stock language decoder, taken apart so that we can run the loop over its layers."""

from typing import Any

from torch import Tensor

from visual_depth.engine.attention import Attend
from visual_depth.families.family import Family
from visual_depth.measures.flops import DecoderShape

Rotary = tuple[Tensor, Tensor]


class Decoder:
    def __init__(self, model: Any, family: Family) -> None:
        self.module = family.decoder(model)
        self.shape = DecoderShape.of(self.module.config)
        self.layers = list(self.module.layers)
        self.embedding = self.module.get_input_embeddings()
        self.head = model.get_output_embeddings()
        self._family = family

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding(token_ids.to(self.embedding.weight.device))

    def rotary(self, hidden: Tensor, positions: Tensor) -> Rotary:
        """For `positions` of [rows, tokens, axes]."""
        return self.module.rotary_emb(hidden, self._family.position_ids(positions.to(hidden.device)))

    def run_layer(self, index: int, hidden: Tensor, rotary: Rotary, attend: Attend) -> Tensor:
        """From state `index` to state `index + 1`."""
        return self.layers[index](hidden, position_embeddings=rotary, attend=attend)

    def logits(self, last_state: Tensor) -> Tensor:
        return self.head(self.module.norm(last_state))


def rotary_rows(rotary: Rotary, rows: slice) -> Rotary:
    # Counted from the end: some Qwen releases put their three axes first.
    return rotary[0][..., rows, :, :], rotary[1][..., rows, :, :]
