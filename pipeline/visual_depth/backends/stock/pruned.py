"""The backend for a model whose tower we can run, but not its decoder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from visual_depth.backends.engine.feature_check import on_our_features
from visual_depth.backends.engine.tuning import tune_tower
from visual_depth.backends.stock.pruning import PrunedPrompt, TokenPruner
from visual_depth.backends.stock.whole import BatchRow, StockModel
from visual_depth.families.flops import Trace
from visual_depth.methods.suits import view_of
from visual_depth.requests import Request


@dataclass(frozen=True)
class PrunedRow(BatchRow):
    pruned: PrunedPrompt


class PrunedModel(StockModel):
    """A model whose stock `generate` is fed only the tokens that a setting keeps."""

    def set_up(self) -> None:
        super().set_up()
        tune_tower(self.model, self.family)
        self._pruner = TokenPruner(self.model, self.processor, self.family, self.hooks, self.cache_prefix)
        self.layers = len(self._pruner.decoder.layers)

    @torch.inference_mode()
    def row(self, request: Request) -> PrunedRow:
        inputs = super().row(request).inputs
        prompt = self._pruner.encoder(inputs, view_of(request.method, self.layers))
        pruned = self._pruner.prune(prompt, request.method, self.hooks.counts_flops)
        tokens, images = [len(pruned.tokens)] * self.layers, [int(pruned.tokens.is_image.sum())] * self.layers
        by_token = ("input_ids", "attention_mask", "mm_token_type_ids")
        shortened = {name: inputs[name][:, pruned.tokens.order] for name in by_token if name in inputs}
        return PrunedRow(
            request, shortened, Trace(tokens, tokens, images, prompt.vision_flops, pruned.scoring_flops), pruned
        )

    @contextmanager
    def feeding(self, rows: Sequence[Any]) -> Iterator[None]:
        if not isinstance(rows[0], PrunedRow):  # The self-check's plain one.
            yield
            return
        longest = max(row.tokens for row in rows)
        columns = [torch.arange(longest - row.tokens, longest) for row in rows]
        with self._pruner.hooked(), self._pruner.feeding([row.pruned for row in rows], columns, longest):
            yield

    def checking_features(self, row: PrunedRow) -> AbstractContextManager[object]:
        return on_our_features(self.model, row.pruned.tokens)

    def costs(self, trace: Trace, new_tokens: int) -> Mapping[str, float]:
        return self._pruner.decoder.shape.costs(trace, new_tokens, self.model.dtype.itemsize)
