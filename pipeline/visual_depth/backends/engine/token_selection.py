"""Choosing the next tokens. A step's logits are reduced on their device to a few candidates for each row.

Each strategy is a coroutine, its selector: it is sent its rows' candidates, says how they go on, and at last returns
the reply.
"""

import random
import re
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper

from visual_depth.backends.engine.decode import Logits
from visual_depth.backends.engine.instruments import check_finite
from visual_depth.requests import Beams, Chain, Greedy, Parts, Sampling, Strategy

ROWS_IN_CACHE = 64
# Tokens with their log-probabilities, the best first. Only a beam has more than one.
Candidates = list[tuple[int, float]]
# Yields, for each of its rows, the row that it continues and the token that it adds.
TokenSelector = Generator[list[tuple[int, int]], list[Candidates], Parts]


def candidates(logits: Logits, strategies: Sequence[Strategy], step: int, end_tokens: int) -> list[Candidates]:
    """Returns the candidates for each row's next token, under that row's own strategy."""
    highest, likeliest = logits.distinct.max(-1)
    check_finite(highest, "the logits")
    scores = torch.cat([rows.float().log_softmax(-1).amax(-1) for rows in logits.distinct.split(ROWS_IN_CACHE)])
    columns = (each.cpu().numpy()[logits.of_row].tolist() for each in (likeliest, scores))
    found: list[Candidates] = [[each] for each in zip(*columns, strict=True)]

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
            for row, tokens, values in zip(rows, best.indices.tolist(), best.values.tolist(), strict=True):
                found[row] = list(zip(tokens, values, strict=True))
    return found


def sample(logits: Tensor, strategy: Sampling, draws: Sequence[float]) -> Tensor:
    """Returns the token on which each row's uniform draw falls."""
    scores = TemperatureLogitsWarper(float(strategy.temperature))(None, logits)
    if strategy.top_k:
        scores = TopKLogitsWarper(strategy.top_k)(None, scores)
    if strategy.top_p < 1:
        scores = nucleus(scores, strategy.top_p)
    cumulative = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:], right=True)[:, 0]


def nucleus(scores: Tensor, top_p: float) -> Tensor:
    """Filters scores like transformers' `TopPLogitsWarper`, which sorts indices too and is far slower on a CPU."""
    rising = scores.sort().values if scores.is_cuda else torch.from_numpy(np.sort(scores.numpy()))
    dropped = (rising.softmax(-1).cumsum(-1)[:, :-1] <= 1 - top_p).sum(-1, keepdim=True)
    lowest_kept = rising.gather(1, dropped)
    below, tied = scores < lowest_kept, scores == lowest_kept
    first_of_tied = tied & (tied.cumsum(-1) <= dropped - below.sum(-1, keepdim=True))
    return scores.masked_fill(below | first_of_tied, -torch.inf)


def rows_of(strategy: Strategy) -> int:
    return strategy.width if isinstance(strategy, Beams) else 1


@dataclass(frozen=True)
class TokenSelectors:
    """Starts the token selector of each decoding strategy, for one model's tokenizer."""

    tokenizer: Any
    end_tokens: Sequence[int]

    def start(self, strategy: Strategy) -> TokenSelector:
        selector: TokenSelector
        if isinstance(strategy, Beams):
            selector = beam_search(strategy, self.end_tokens)
        elif isinstance(strategy, Chain) and strategy.staged:
            selector = self._in_stages(strategy)
        else:
            selector = self._freely(self.longest(strategy))
        next(selector)
        return selector

    def longest(self, strategy: Strategy) -> int:
        """Returns the most tokens that a reply under this strategy can have."""
        if isinstance(strategy, Chain):
            return 1 + sum(len(self._encode(a)) + budget + len(self._encode(b)) for a, b, budget in strategy.sections)
        return strategy.max_new_tokens if isinstance(strategy, Greedy) else 1

    def _freely(self, longest: int) -> TokenSelector:
        written: list[int] = []
        token = _first((yield []))
        while token not in self.end_tokens:
            written.append(token)
            if len(written) == longest:
                break
            token = _first((yield [(0, token)]))
        return [written]

    def _in_stages(self, chain: Chain) -> TokenSelector:
        """Generates a chain's sections. Tags are forced between them, and the row goes on from its own KV cache."""
        parts, forced = [], list[int]()
        token = _first((yield []))
        for opening, closing, budget in chain.sections:
            for tag_token in forced + self._encode(opening):
                token = _first((yield [(0, tag_token)]))
            written, forced = list[int](), self._encode(closing)
            while token not in self.end_tokens and len(written) < budget:
                written.append(token)
                token = _first((yield [(0, token)]))
                if re.search(chain.tag, self.tokenizer.decode(written)):  # Any tag stands in for the closing one.
                    forced = []
                    break
            parts.append(written)
        return parts

    def _encode(self, text: str) -> list[int]:
        # The wrapper's `encode` resets the padding, which the thread that prepares the next batch may be using.
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids


def _first(offered: list[Candidates]) -> int:
    return offered[0][0][0]


Hypothesis = tuple[float, list[int]]


def beam_search(beams: Beams, end_tokens: Sequence[int]) -> TokenSelector:
    running: list[Hypothesis] = [(0.0, [])]  # The rows start out alike, so only the first is extended.
    finished: list[Hypothesis] = []
    moves: list[tuple[int, int]] = []
    for length in range(1, beams.max_new_tokens + 1):
        offered = yield moves
        extensions = [
            (so_far + score, beam, written, token)
            for beam, (so_far, written) in enumerate(running)
            for token, score in offered[beam]
        ]
        running, moves = [], []
        for rank, (score, beam, written, token) in enumerate(sorted(extensions, key=lambda each: -each[0])):
            if token in end_tokens or length == beams.max_new_tokens:
                if rank < beams.width:
                    finished.append((score / length, written if token in end_tokens else [*written, token]))
            elif len(running) < beams.width:
                running.append((score, [*written, token]))
                moves.append((beam, token))
        finished = sorted(finished, key=lambda hypothesis: -hypothesis[0])[: beams.width]
        if not running or (len(finished) == beams.width and running[0][0] / length <= finished[-1][0]):
            break
    return [finished[0][1]]
