"""Fitting a sweep into memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from visual_depth.engine.decoder import Decoder
from visual_depth.engine.prefill import Branch
from visual_depth.engine.strategies import Strategy

Item = TypeVar("Item")
Result = TypeVar("Result")

CPU_BUDGET = 2 << 30
SHARE_OF_FREE_GPU_MEMORY = 0.7


def default_budget(decoder: Decoder) -> int:
    gpus = {weight.device for weight in decoder.module.parameters() if weight.is_cuda}
    if not gpus:
        return CPU_BUDGET
    free = min(
        torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        for gpu in gpus
    )
    return int(free * SHARE_OF_FREE_GPU_MEMORY)


def chunked(
    decoder: Decoder, branches: Sequence[Branch], strategies: Sequence[Strategy], budget: int
) -> Iterator[list[Branch]]:
    """Groups of branches that fit `budget` bytes, and are near enough in length to be padded together."""
    shape, value_bytes = decoder.shape, decoder.embedding.weight.element_size()
    steps = max(strategy.max_steps for strategy in strategies)
    row_bytes = shape.cached_values(steps, steps, 0) * value_bytes + 16 * shape.vocabulary
    decoding_bytes = sum(strategy.rows for strategy in strategies) * row_bytes

    chunk: list[Branch] = []
    values_per_token = 0
    for branch in sorted(branches, key=lambda branch: (len(branch.kept), branch.variant.depth)):
        # Its keys and values after its depth, and its state, which is held twice while it is padded.
        own = shape.cached_values(0, 1, branch.variant.depth) + 2 * shape.width
        needed = (values_per_token + own) * len(branch.kept) * value_bytes + (len(chunk) + 1) * decoding_bytes
        if chunk and (needed > budget or len(branch.kept) > 2 * len(chunk[0].kept)):
            yield chunk
            chunk, values_per_token = [], 0
        chunk.append(branch)
        values_per_token += own
    yield chunk


def halving(work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
    """`work` on all `items`, or on each half of them if the device runs out of memory."""
    try:
        return work(items)
    except torch.OutOfMemoryError:
        if len(items) == 1:
            raise
    # Outside the handler, so that the failed attempt's tensors are free again.
    torch.cuda.empty_cache()
    half = len(items) // 2
    return halving(work, items[:half]) + halving(work, items[half:])
