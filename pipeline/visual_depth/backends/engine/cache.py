"""The prompts' KV cache. Paths that share a node in a layer share its row there."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from visual_depth.backends.engine.attention import KeysValues, bias_hiding


class Block:
    """One layer's keys and values for some nodes of like length, a padded row each."""

    stored: KeysValues

    def __init__(self, rows: Sequence[tuple[Tensor, int]]) -> None:
        """Takes each row as its tokens' indices in the prompt, and that prompt's whole length."""
        self._rows = rows
        self._longest = max(len(order) for order, _ in rows)
        self._farthest = max(length for _, length in rows)

    def fill(self, start: int, part: KeysValues) -> None:
        rows, heads, tokens, width = part.keys.shape
        if not start:
            self.stored = KeysValues(*part.keys.new_zeros(2, len(self._rows), heads, self._longest, width))
        for whole, new in zip(self.stored, part, strict=True):
            whole[start : start + rows, :, :tokens] = new

    def in_view(self, step: int, window: int | None) -> tuple[KeysValues, Tensor | None]:
        """Returns what a decoding `step` attends to, and a bias that hides the padding and what has left the window."""
        if window is None or window > self._farthest + step:
            return self.stored, self._padding_bias
        visible = (self._distances > 0) & (self._distances + step < window)
        # The columns that every row has left behind are skipped. The kernel needs one, even if it is hidden.
        first = int(visible.any(0).int().argmax()) if visible.any() else -1
        keys, values = (part[:, :, first:] for part in self.stored)
        return KeysValues(keys, values), bias_hiding(~visible[:, first:], keys)

    @cached_property
    def _padding_bias(self) -> Tensor | None:
        lengths = torch.tensor([len(order) for order, _ in self._rows])
        if lengths.min() == self._longest:
            return None
        return bias_hiding(torch.arange(self._longest) >= lengths[:, None], self.stored.keys)

    @cached_property
    def _distances(self) -> Tensor:
        """How far each token lies before the first new one, with 0 for padding."""
        return pad_sequence([length - order for order, length in self._rows], batch_first=True)


class PromptCache:
    def __init__(self, layers: int, paths: int) -> None:
        self.blocks: list[list[Block]] = [[] for _ in range(layers)]
        # Where each path's keys are in each layer.
        self.block_of = np.zeros((layers, paths), np.int64)
        self.row_of = np.zeros((layers, paths), np.int64)

    def add(self, layer: int, block: Block, paths_by_row: Sequence[list[int]]) -> None:
        for row, paths in enumerate(paths_by_row):
            self.block_of[layer, paths], self.row_of[layer, paths] = len(self.blocks[layer]), row
        self.blocks[layer].append(block)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for blocks in self.blocks for block in blocks for part in block.stored)
