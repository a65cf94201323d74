"""Each strategy as a writer: it is sent its rows' candidates, says how they go on, and at last returns the reply."""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from visual_depth.engine.beams import beam_search
from visual_depth.engine.candidates import Candidates
from visual_depth.spec.requests import Parts
from visual_depth.spec.strategies import Beams, Chain, Greedy, Strategy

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
