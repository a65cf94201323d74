"""Beam search, as transformers does it with a length penalty of 1 and no early stopping."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from visual_depth.engine.stepper import Move
from visual_depth.engine.strategies import Parts, Search

Hypothesis = tuple[float, list[int]]


@dataclass(frozen=True)
class Beams:
    max_steps: int
    rows: int

    def start(self, count: int, end_tokens: Sequence[int]) -> Search:
        return _BeamSearch(self, count, end_tokens)


class _BeamSearch:
    def __init__(self, beams: Beams, count: int, end_tokens: Sequence[int]) -> None:
        self.replies: list[Parts] = [[] for _ in range(count)]
        self._width, self._max_steps, self._end_tokens = beams.rows, beams.max_steps, end_tokens
        # A branch's beams start out alike, so only its first may be extended.
        self._running: list[Hypothesis] = [
            (-torch.inf if row % self._width else 0.0, []) for row in range(count * self._width)
        ]
        self._finished: list[list[Hypothesis]] = [[] for _ in range(count)]

    def step(self, logits: Tensor, rows: list[int]) -> list[Move]:
        so_far = torch.tensor([self._running[row][0] for row in rows], device=logits.device)
        totals = logits.float().log_softmax(-1) + so_far[:, None]
        # Enough candidates that `width` of them go on, however many are end tokens.
        best = totals.view(len(rows) // self._width, -1).topk(self._width * (1 + len(self._end_tokens)))
        moves = []
        for first, scores, indices in zip(
            rows[:: self._width], best.values.tolist(), best.indices.tolist(), strict=True
        ):
            candidates = [divmod(index, logits.shape[1]) for index in indices]
            moves += self._extend(first, scores, candidates)
        return moves

    def _extend(self, first: int, scores: list[float], candidates: list[tuple[int, int]]) -> list[Move]:
        """One branch's step. Its rows start at `first`; candidates are (beam, token), best first."""
        branch, length = first // self._width, len(self._running[first][1]) + 1
        finished, running, moves = self._finished[branch], list[Hypothesis](), list[Move]()
        for rank, (score, (beam, token)) in enumerate(zip(scores, candidates, strict=True)):
            written = self._running[first + beam][1]
            if token in self._end_tokens or length == self._max_steps:
                if rank < self._width:
                    finished.append((score / length, written if token in self._end_tokens else [*written, token]))
            elif len(running) < self._width:
                moves.append(Move(first + len(running), first + beam, token))
                running.append((score, [*written, token]))
        finished[:] = sorted(finished, key=lambda hypothesis: -hypothesis[0])[: self._width]
        if not running or (len(finished) == self._width and running[0][0] / length <= finished[-1][0]):
            self.replies[branch] = [finished[0][1]]
            return []
        self._running[first : first + self._width] = running
        return moves
