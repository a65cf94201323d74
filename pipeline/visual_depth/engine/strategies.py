"""How tokens are chosen. Nothing is read from a checkpoint's generation defaults but its end tokens."""

import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from visual_depth.engine.stepper import Move

# A reply's token ids, by section. Only chains have more than one.
Parts = list[list[int]]
# Is sent the model's choice; yields the token to go on with; returns the reply.
Writer = Generator[int, int, Parts]


class Search(Protocol):
    """A strategy at work on `count` branches. Its rows are numbered from 0, a branch's rows together."""

    replies: list[Parts]

    def step(self, logits: Tensor, rows: list[int]) -> list[Move]:
        """Given the logits of its live rows, how each row that is not finished goes on."""


class Strategy(Protocol):
    @property
    def rows(self) -> int:
        """Rows per branch."""

    @property
    def max_steps(self) -> int: ...

    def start(self, count: int, end_tokens: Sequence[int]) -> Search: ...


@dataclass(frozen=True)
class Greedy:
    max_new_tokens: int
    rows = 1

    @property
    def max_steps(self) -> int:
        return self.max_new_tokens

    def start(self, count: int, end_tokens: Sequence[int]) -> Search:
        return _OneRowEach(self, [self.write(end_tokens) for _ in range(count)])

    def choose(self, logits: Tensor, step: int) -> Tensor:
        return logits.argmax(-1)

    def write(self, end_tokens: Sequence[int]) -> Writer:
        written: list[int] = []
        token = yield -1
        while token not in end_tokens:
            written.append(token)
            if len(written) == self.max_new_tokens:
                break
            token = yield token
        return [written]


@dataclass(frozen=True)
class Sampling(Greedy):
    """Its random numbers come from `seed` alone, so the rest of the batch cannot change an output."""

    seed: str = ""
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def choose(self, logits: Tensor, step: int) -> Tensor:
        scores = TemperatureLogitsWarper(float(self.temperature))(None, logits.float())
        if self.top_k:
            scores = TopKLogitsWarper(self.top_k)(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        cumulative = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
        draw = random.Random(f"{self.seed}/{step}").random()
        return torch.searchsorted(cumulative, draw * cumulative[:, -1:], right=True)[:, 0]


class _OneRowEach:
    def __init__(self, strategy: Greedy, writers: list[Writer]) -> None:
        self.replies: list[Parts] = [[] for _ in writers]
        self._strategy = strategy
        self._writers = writers
        self._step = 0
        for writer in writers:
            next(writer)

    def step(self, logits: Tensor, rows: list[int]) -> list[Move]:
        moves = []
        for row, token in zip(rows, self._strategy.choose(logits, self._step).tolist(), strict=True):
            try:
                moves.append(Move(row, row, self._writers[row].send(token)))
            except StopIteration as finished:
                self.replies[row] = finished.value
        self._step += 1
        return moves
