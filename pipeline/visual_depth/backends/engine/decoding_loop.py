"""The decoding loop. The rows of all requests advance as one batch, which finished ones leave."""

from collections.abc import Sequence
from itertools import count, islice

import numpy as np
from torch import Tensor

from visual_depth.backends.engine.decode import DecodingBatch, Logits, Move
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.prefill import Prefilled
from visual_depth.backends.engine.token_selection import TokenSelectors, candidates, rows_of
from visual_depth.requests import Greedy, Parts, Strategy


def decode_replies(
    decoder: Decoder,
    selectors: TokenSelectors,
    prefilled: Prefilled,
    first_logits: Tensor,
    asked: Sequence[tuple[int, Strategy]],
) -> list[tuple[Parts, list[float] | None]]:
    """Returns the reply for each (number of a path, strategy), and if it is greedy, its tokens' log-probabilities."""
    live = {number: selectors.start(strategy) for number, (_, strategy) in enumerate(asked)}
    replies: list[Parts] = [[] for _ in asked]
    scores: list[list[float]] = [[] for _ in asked]
    logits = Logits(first_logits, np.array([path for path, strategy in asked for _ in range(rows_of(strategy))]))
    first_row: dict[int, int] = {}
    path_of_row: list[int] = []
    for step in count():
        strategies = [asked[number][1] for number in live for _ in range(rows_of(asked[number][1]))]
        offered, moves = iter(candidates(logits, strategies, step, len(selectors.end_tokens))), list[Move]()
        for number, selector in list(live.items()):
            path, strategy = asked[number]
            own = list(islice(offered, rows_of(strategy)))
            if type(strategy) is Greedy:
                scores[number].append(own[0][0][1])
            try:
                going_on = selector.send(own)
            except StopIteration as finished:
                replies[number] = finished.value
                del live[number]
                continue
            if not step:  # Only what outlives its first token gets rows in the batch.
                first_row[number] = len(path_of_row)
                path_of_row += [path] * rows_of(strategy)
            first = first_row[number]
            moves += [Move(first + row, first + parent, token) for row, (parent, token) in enumerate(going_on)]
        if not live:
            break
        if not step:
            steps = max(map(selectors.longest, {asked[number][1] for number in live})) - 1
            batch = DecodingBatch(decoder, prefilled, path_of_row, steps)
        logits = batch.advance(moves)
    return [(parts, own or None) for parts, own in zip(replies, scores, strict=True)]
