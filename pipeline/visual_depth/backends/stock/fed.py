"""The backend for a model whose tower we can run, but not its decoder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from visual_depth.backends.engine.feature_check import on_our_features
from visual_depth.backends.engine.tuning import tune_tower
from visual_depth.backends.stock.fewer_tokens import FewerTokens, LetIn
from visual_depth.backends.stock.whole import Row, StockModel
from visual_depth.families.flops import Trace
from visual_depth.methods.suits import view_of
from visual_depth.requests import Request


@dataclass(frozen=True)
class FedRow(Row):
    let_in: LetIn


class FedModel(StockModel):
    """A model whose stock `generate` is fed only the tokens that a setting keeps."""

    def take_apart(self) -> None:
        super().take_apart()
        tune_tower(self.model, self.family)
        self._fewer = FewerTokens(self.model, self.processor, self.family, self.hooks, self.cache_prefix)
        self.layers = len(self._fewer.decoder.layers)

    @torch.inference_mode()
    def row(self, request: Request) -> FedRow:
        inputs = super().row(request).inputs
        prompt = self._fewer.encoder(inputs, view_of(request.method, self.layers))
        let_in = self._fewer.let_in(prompt, request.method, self.hooks.counts_flops)
        tokens, images = [len(let_in.tokens)] * self.layers, [int(let_in.tokens.is_image.sum())] * self.layers
        by_token = ("input_ids", "attention_mask", "mm_token_type_ids")
        shortened = {name: inputs[name][:, let_in.tokens.order] for name in by_token if name in inputs}
        return FedRow(
            request, shortened, Trace(tokens, tokens, images, prompt.vision_flops, let_in.scoring_flops), let_in
        )

    @contextmanager
    def feeding(self, rows: Sequence[Any]) -> Iterator[None]:
        if not isinstance(rows[0], FedRow):  # The self-check's plain one.
            yield
            return
        longest = max(row.tokens for row in rows)
        columns = [torch.arange(longest - row.tokens, longest) for row in rows]
        with self._fewer.hooked(), self._fewer.feeding([row.let_in for row in rows], columns, longest):
            yield

    def checking_features(self, row: FedRow) -> AbstractContextManager[object]:
        return on_our_features(self.model, row.let_in.tokens)

    def costs(self, trace: Trace, new_tokens: int) -> Mapping[str, float]:
        return self._fewer.decoder.shape.costs(trace, new_tokens, self.model.dtype.itemsize)
