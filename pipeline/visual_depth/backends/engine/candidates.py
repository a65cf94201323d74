"""One step's logits, reduced on their device to the few tokens that each row may go on with."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper

from visual_depth.backends.engine.decode import Logits
from visual_depth.backends.engine.instruments import check_finite
from visual_depth.requests import Beams, Sampling, Strategy

# Tokens with their log-probabilities, the best first. Only a beam has more than one, or reads the numbers.
Candidates = list[tuple[int, float]]


def candidates(logits: Logits, strategies: Sequence[Strategy], step: int, end_tokens: int) -> list[Candidates]:
    """For each row, under its own strategy."""
    highest, likeliest = logits.distinct.max(-1)
    check_finite(highest, "the logits")
    found: list[Candidates] = [[(token, 0.0)] for token in likeliest.cpu().numpy()[logits.of_row].tolist()]

    alike: dict[Sampling | Beams, list[int]] = defaultdict(list)
    draws = {}
    for row, strategy in enumerate(strategies):
        if isinstance(strategy, Sampling):
            draws[row] = random.Random(f"{strategy.seed}/{step}").random()
            alike[replace(strategy, seed="")].append(row)
        elif isinstance(strategy, Beams):
            alike[strategy].append(row)
    for strategy, rows in alike.items():
        own = logits.distinct[logits.of_row[rows]].float()
        if isinstance(strategy, Sampling):
            for row, token in zip(rows, sample(own, strategy, [draws[row] for row in rows]).tolist(), strict=True):
                found[row] = [(token, 0.0)]
        else:
            # Enough that `width` of them go on, however many are end tokens.
            best = own.log_softmax(-1).topk(strategy.width * (1 + end_tokens))
            for row, tokens, scores in zip(rows, best.indices.tolist(), best.values.tolist(), strict=True):
                found[row] = list(zip(tokens, scores, strict=True))
    return found


def sample(logits: Tensor, strategy: Sampling, draws: Sequence[float]) -> Tensor:
    """The token on which each row's uniform draw falls."""
    scores = TemperatureLogitsWarper(float(strategy.temperature))(None, logits)
    if strategy.top_k:
        scores = TopKLogitsWarper(strategy.top_k)(None, scores)
    if strategy.top_p < 1:
        scores = nucleus(scores, strategy.top_p)
    cumulative = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:], right=True)[:, 0]


def nucleus(scores: Tensor, top_p: float) -> Tensor:
    """As transformers' `TopPLogitsWarper`, which sorts indices too and so takes a CPU many times as long."""
    rising = scores.sort().values if scores.is_cuda else torch.from_numpy(np.sort(scores.numpy()))
    dropped = (rising.softmax(-1).cumsum(-1)[:, :-1] <= 1 - top_p).sum(-1, keepdim=True)
    lowest_kept = rising.gather(1, dropped)
    below, tied = scores < lowest_kept, scores == lowest_kept
    first_of_tied = tied & (tied.cumsum(-1) <= dropped - below.sum(-1, keepdim=True))
    return scores.masked_fill(below | first_of_tied, -torch.inf)
