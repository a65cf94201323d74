"""A cut's rivals at the cut's own prefill cost. How many tokens that buys depends on the prompt."""

from __future__ import annotations

from dataclasses import dataclass

from visual_depth.methods.baselines import RandomRank
from visual_depth.methods.by_attention import FastV, last_token_attention
from visual_depth.methods.method import Method, Step
from visual_depth.methods.seen import Seen
from visual_depth.methods.steps import Score, keep_highest
from visual_depth.methods.tokens import Tokens


@dataclass(frozen=True)
class RandomAtCostOf(Method):
    cut: int
    seed: int

    def steps(self, layers: int) -> list[Step]:
        return [KeepAtCostOf(0, self.cut, RandomRank(self.seed))]


@dataclass(frozen=True)
class FastVAtCostOf(Method):
    cut: int

    def steps(self, layers: int) -> list[Step]:
        return [KeepAtCostOf(FastV.layer, self.cut, last_token_attention)]


@dataclass(frozen=True)
class KeepAtCostOf(Step):
    cut: int
    score: Score

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        images = int(tokens.is_image.sum())
        share = seen.shape.share_at_equal_cost(images, len(tokens) - images, self.cut, self.after)
        return keep_highest(tokens, self.score(tokens, seen), round(share * images))
