"""The sweep: prompts by variants by strategies, on one trunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from torch import Tensor

from visual_depth.engine.chunks import chunked, default_budget, halving
from visual_depth.engine.decoder import Decoder
from visual_depth.engine.encoder import Prompt
from visual_depth.engine.prefill import Branch, Staircase, Trunk, run_branches, run_trunk
from visual_depth.engine.stepper import Move, Stepper
from visual_depth.engine.strategies import Parts, Strategy
from visual_depth.spec.variants import Variant


@dataclass(frozen=True)
class Swept:
    """What one variant made of one prompt."""

    first_logits: Tensor
    replies: list[Parts]  # One per strategy.


@dataclass(frozen=True)
class Sweep:
    decoder: Decoder
    variants: Sequence[Variant]
    strategies: Sequence[Strategy]
    end_tokens: Sequence[int]
    budget: int | None
    donor: Prompt | None = None

    def __call__(self, prompts: Sequence[Prompt]) -> list[list[Swept]]:
        """For each prompt, for each variant."""
        variants = dict.fromkeys(self.variants)
        wanted_states = set().union(*(variant.reads for variant in variants))
        trunk = run_trunk(self.decoder, prompts, wanted_states)
        if self.donor:
            trunk.passes[0].donor = run_trunk(self.decoder, [self.donor], wanted_states).passes[0]
        branches = [
            Branch(index, variant, variant.kept(base).nonzero()[:, 0])
            for index, base in enumerate(trunk.passes)
            for variant in variants
        ]
        swept = {}
        for chunk in chunked(self.decoder, branches, self.strategies, self.budget or default_budget(self.decoder)):
            chunk.sort(key=lambda branch: branch.variant.depth)
            for branch, result in zip(chunk, halving(partial(self._run_chunk, trunk), chunk), strict=True):
                swept[branch.prompt, branch.variant] = result
        return [[swept[index, variant] for variant in self.variants] for index in range(len(prompts))]

    def _run_chunk(self, trunk: Trunk, branches: Sequence[Branch]) -> list[Swept]:
        staircase = run_branches(self.decoder, trunk, branches)
        replies = zip(*self._decode(staircase), strict=True)
        return [Swept(logits, list(reply)) for logits, reply in zip(staircase.logits.cpu(), replies, strict=True)]

    def _decode(self, staircase: Staircase) -> list[list[Parts]]:
        """For each strategy, for each branch. All their rows advance as one batch, which finished rows leave."""
        count = len(staircase.branches)
        searches = [strategy.start(count, self.end_tokens) for strategy in self.strategies]
        branch_of_row = [
            branch for strategy in self.strategies for branch in range(count) for _ in range(strategy.rows)
        ]
        first_rows = [0, *accumulate(count * strategy.rows for strategy in self.strategies)]
        live = [list(range(count * strategy.rows)) for strategy in self.strategies]
        steps = max(strategy.max_steps for strategy in self.strategies) - 1
        stepper = Stepper(self.decoder, staircase, branch_of_row, steps)
        logits = staircase.logits[branch_of_row]
        while True:
            moves = []
            for index, own_logits in enumerate(logits.split([len(rows) for rows in live])):
                own = searches[index].step(own_logits, live[index]) if live[index] else []
                live[index] = [move.row for move in own]
                first = first_rows[index]
                moves += [Move(first + row, first + parent, token) for row, parent, token in own]
            if not moves:
                return [search.replies for search in searches]
            logits = stepper.advance(moves)
