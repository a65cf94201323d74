"""Each strategy as a writer: it is sent its rows' candidates, says how they go on, and at last returns the reply."""

from __future__ import annotations

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from visual_depth.backends.engine.candidates import Candidates
from visual_depth.requests import Beams, Chain, Greedy, Parts, Strategy

# Yields, for each of its rows, the row that it continues and the token that it adds.
Writer = Generator[list[tuple[int, int]], list[Candidates], Parts]


def rows_of(strategy: Strategy) -> int:
    return strategy.width if isinstance(strategy, Beams) else 1


@dataclass(frozen=True)
class Writers:
    tokenizer: Any
    end_tokens: Sequence[int]

    def start(self, strategy: Strategy) -> Writer:
        writer: Writer
        if isinstance(strategy, Beams):
            writer = beam_search(strategy, self.end_tokens)
        elif isinstance(strategy, Chain) and strategy.staged:
            writer = self._in_stages(strategy)
        else:
            writer = self._freely(self.longest(strategy))
        next(writer)
        return writer

    def longest(self, strategy: Strategy) -> int:
        """The most tokens that it can take."""
        if isinstance(strategy, Chain):
            return 1 + sum(len(self._encode(a)) + budget + len(self._encode(b)) for a, b, budget in strategy.sections)
        return strategy.max_new_tokens if isinstance(strategy, Greedy) else 1

    def _freely(self, longest: int) -> Writer:
        written: list[int] = []
        token = _first((yield []))
        while token not in self.end_tokens:
            written.append(token)
            if len(written) == longest:
                break
            token = _first((yield [(0, token)]))
        return [written]

    def _in_stages(self, chain: Chain) -> Writer:
        """Tags are forced between sections, and the row goes on from its own keys and values."""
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
        # The wrapper's `encode` resets the padding, which the thread that prepares the next wave may be using.
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids


def _first(offered: list[Candidates]) -> int:
    return offered[0][0][0]


Hypothesis = tuple[float, list[int]]


def beam_search(beams: Beams, end_tokens: Sequence[int]) -> Writer:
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
