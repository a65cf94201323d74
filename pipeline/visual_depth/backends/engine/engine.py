"""A loaded model, split into the components that a request passes through."""

import torch

from visual_depth.backends.engine.attention import IMPLEMENTATION
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.encoder import Encoder, Prompt
from visual_depth.backends.engine.token_selection import TokenSelectors
from visual_depth.backends.engine.tuning import tune_decoder, tune_tower
from visual_depth.backends.local import LocalModel
from visual_depth.requests import Turn


class Engine(LocalModel):
    """A local model whose layers run under our own loop.

    `chat` turns a turn into the model's inputs, `encoder` turns those into a prompt, and `decoder` and `selectors`
    generate the reply.
    """

    def set_up(self) -> None:
        self.decoder = Decoder(self.model, self.family)
        self.encoder = Encoder(self.model, self.processor, self.family, self.decoder, self.hooks, self.cache_prefix)
        self.layers = len(self.decoder.layers)
        self.decoder.module.set_attn_implementation(IMPLEMENTATION)
        tune_tower(self.model, self.family)
        tune_decoder(self.model, self.family)

    @property
    def residual_dtype(self) -> torch.dtype:
        return self.decoder.dtype

    def encode(self, turn: Turn) -> Prompt:
        return self.encoder(self.chat(turn))

    @property
    def selectors(self) -> TokenSelectors:
        return TokenSelectors(self.processor.tokenizer, self.end_tokens)
