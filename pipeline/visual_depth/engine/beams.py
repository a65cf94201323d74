"""Beam search, as transformers does it with a length penalty of 1 and no early stopping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from visual_depth.spec.strategies import Beams

if TYPE_CHECKING:
    from visual_depth.engine.writers import Writer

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
