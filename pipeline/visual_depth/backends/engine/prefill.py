"""Prefill as a tree. Paths run through the layers together, and part at the first step in which they differ."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, takewhile

import numpy as np
import torch
from torch import Tensor

from visual_depth.backends.engine.cache import Block, PromptCache
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.encoder import Prefix, Prompt
from visual_depth.backends.engine.guard import guarded
from visual_depth.backends.engine.ragged import run_ragged
from visual_depth.backends.engine.seen import Attended, SeenInPrefill
from visual_depth.families.flops import Trace
from visual_depth.methods.method import Method, Step
from visual_depth.methods.suits import steps_of
from visual_depth.methods.tokens import Tokens

# A layer takes about this many tokens at a time, which bounds the MLP's temporaries.
TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16384}
# Questions on one image run apart from others if that spares this share of those tokens. Small products are slower.
WORTH_RUNNING_APART = 0.125
# Attention pads each row to its whole length, so sharing lets a layer take at most this many times as many rows.
MOST_SHARING = 8


@dataclass(frozen=True)
class Path:
    prompt: Prompt
    method: Method


@dataclass(frozen=True)
class Node:
    """The tokens that some paths have in common."""

    prompt: Prompt
    tokens: Tokens
    waiting: Mapping[int, tuple[Step, ...]]  # For each of those paths, by number, the steps that it has yet to take.
    prefix: Prefix  # As much of the prompt's as no step has touched.
    earlier: Mapping[int, Tokens] = field(default_factory=dict)
    attended: Attended | None = None

    def steps_due(self, state: int) -> bool:
        return any(steps and steps[0].after == state for steps in self.waiting.values())


@dataclass(frozen=True)
class Prefilled:
    paths: Sequence[Path]
    last_states: list[Tensor]  # For each path: [tokens, width].
    cache: PromptCache
    counts: np.ndarray  # [paths, keys and queries and image tokens, layers]
    scoring_flops: np.ndarray | None  # For each path.

    def trace(self, path: int) -> Trace:
        scoring = 0 if self.scoring_flops is None else int(self.scoring_flops[path])
        keys, queries, images = self.counts[path].tolist()
        return Trace(keys, queries, images, self.paths[path].prompt.vision_flops, scoring)


def prefill(
    decoder: Decoder, paths: Sequence[Path], *, decoding: bool = True, room: float = math.inf, counted: bool = False
) -> Prefilled:
    """Runs the paths' prompts through the decoder. The KV cache is kept only for `decoding`.

    In training, the layers keep their inner values for `room` tokens in all, and later ones are computed again in the
    backward pass. If it is `counted`, the steps' FLOPs are counted, which takes time that a latency must not include.
    """
    layers = len(decoder.layers)
    steps = {method: steps_of(method, layers) for method in dict.fromkeys(path.method for path in paths)}
    roots: dict[Prompt, dict[int, tuple[Step, ...]]] = defaultdict(dict)
    for number, path in enumerate(paths):
        roots[path.prompt][number] = steps[path.method]
    nodes = [Node(prompt, prompt.tokens, waiting, prompt.prefix) for prompt, waiting in roots.items()]
    cache, counts = PromptCache(layers, len(paths)), np.zeros((len(paths), 3, layers), np.int64)
    scoring = np.array([_tower_scoring(path.prompt, steps[path.method]) for path in paths]) if counted else None

    for layer in range(layers):
        parted = [branch for node in nodes for branch in _branches(decoder, paths, scoring, node, layer)]
        nodes, room = [], room - sum(len(node.tokens) for node in parted)
        for groups in (list(_groups(bucket)) for bucket in _buckets(parted)):
            bucket = [node for group in groups for node in group]
            block = Block([(node.tokens.order, len(node.prompt.tokens)) for node in bucket]) if decoding else None
            nodes += _run_layer(decoder, layer, groups, block, recompute=room < 0)
            if block:
                cache.add(layer, block, [list(node.waiting) for node in bucket])
        for node in parted:
            own = node.tokens
            counts[list(node.waiting), :, layer] = len(own), int((~own.frozen).sum()), int(own.is_image.sum())

    ends = (branch for node in nodes for branch in _branches(decoder, paths, scoring, node, layers))
    last_states = {path: end.tokens.states for end in ends for path in end.waiting}
    return Prefilled(paths, [last_states[path] for path in range(len(paths))], cache, counts, scoring)


def _tower_scoring(prompt: Prompt, steps: Sequence[Step]) -> int:
    return prompt.tower_attention.flops if prompt.tower_attention and any(step.reads_tower for step in steps) else 0


def _branches(
    decoder: Decoder, paths: Sequence[Path], scoring: np.ndarray | None, node: Node, state: int
) -> list[Node]:
    """Returns the nodes that `node` becomes through the steps due at `state`.

    Each distinct step is taken once, and its FLOPs are added to its paths' `scoring`.
    """
    if state not in node.earlier and any(state in step.reads for steps in node.waiting.values() for step in steps):
        node = replace(node, earlier={**node.earlier, state: node.tokens})
    if not node.steps_due(state):
        return [node]
    staying, branches = {}, []
    leaving: dict[Step, dict[int, tuple[Step, ...]]] = defaultdict(dict)
    for path, steps in node.waiting.items():
        if steps and steps[0].after == state:
            leaving[steps[0]][path] = steps[1:]
        else:
            staying[path] = steps
    for step, waiting in leaving.items():
        asked, target = node.prompt.split(node.tokens)
        seen = SeenInPrefill(step, decoder, node.prompt, asked, node.attended, node.earlier)
        # Here tokens leave. Rows that a step does not return are never computed again.
        left, flops = guarded(step, asked, seen, paths[next(iter(waiting))].method, counted=scoring is not None)
        if scoring is not None:
            scoring[list(waiting)] += flops
        tokens = node.tokens if left is asked else Tokens.joined([left, target]) if target else left
        stepped = replace(node, tokens=tokens, waiting=waiting, prefix=_untouched_prefix(node, tokens))
        for branch in _branches(decoder, paths, scoring, stepped, state):
            if branch.tokens is node.tokens:
                staying |= branch.waiting
            else:
                branches.append(branch)
    return [replace(node, waiting=staying), *branches] if staying else branches


def _untouched_prefix(node: Node, after: Tokens) -> Prefix:
    """Returns what a step leaves of a node's prefix. It never ends within an image, whose tokens may look ahead."""
    before, fields = node.tokens, ("order", "positions", "frozen", "states", "late")
    for prefix in (node.prefix, node.prefix[: node.prompt.image_span.start]):
        count = len(prefix)
        if before is after or all(
            torch.equal(vars(before)[name][:count], vars(after)[name][:count]) for name in fields
        ):
            return prefix
    return ()


def _buckets(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Groups nodes that are alike enough to be padded together: in length, and in whether several paths share each."""
    bucket: list[Node] = []
    for node in sorted(nodes, key=lambda node: (len(node.waiting) > 1, len(node.tokens))):
        if bucket and (
            len(node.tokens) > 1.25 * len(bucket[0].tokens) + 16
            or (len(node.waiting) > 1) != (len(bucket[0].waiting) > 1)
        ):
            yield bucket
            bucket = []
        bucket.append(node)
    yield bucket


def _shared(nodes: Sequence[Node]) -> int:
    """Returns the length of the nodes' common prefix. A cut leaves little but text, of which this is a good part."""
    columns = zip(*{node.prefix for node in nodes}, strict=False)
    return len(list(takewhile(lambda token_ids: len(set(token_ids)) == 1, columns))) if len(nodes) > 1 else 0


def _groups(bucket: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """Splits a bucket into the nodes that pass a layer in one call. The questions on one image go together."""
    most_tokens, by_image = TOKENS_AT_ONCE[bucket[0].tokens.states.device.type], defaultdict[Prefix, list[Node]](list)
    for node in bucket:
        stop = node.prompt.image_span.stop
        by_image[node.prefix[:stop] if len(node.prefix) >= stop else ()].append(node)
    apart = {
        start: nodes
        for start, nodes in by_image.items()
        if len(start) * (len(nodes) - 1) >= WORTH_RUNNING_APART * most_tokens
    }
    others = [node for start, nodes in by_image.items() if start not in apart for node in nodes]
    for start, nodes in (*apart.items(), ((), others)):
        longest = max((len(node.tokens) for node in nodes), default=1)
        at_once = max(1, most_tokens // max(longest - len(start), longest // MOST_SHARING))
        yield from (nodes[first : first + at_once] for first in range(0, len(nodes), at_once))


def _run_layer(
    decoder: Decoder, layer: int, groups: Sequence[Sequence[Node]], block: Block | None, recompute: bool
) -> Iterator[Node]:
    for start, nodes in zip(accumulate(map(len, groups), initial=0), groups, strict=False):
        output = run_ragged(decoder, layer, [node.tokens for node in nodes], _shared(nodes), recompute)
        if block:
            block.fill(start, output.block)
        for row, (node, states) in enumerate(zip(nodes, output.states, strict=True)):
            tokens, attended = node.tokens.replace(states=states), None
            if tokens.late.shape[1]:
                tokens = tokens.replace(states=states + tokens.late[:, 0].to(states.device), late=tokens.late[:, 1:])
            if node.steps_due(layer + 1):
                asked = len(tokens) - node.prompt.target_tokens
                order, keys = tokens.order[:asked], output.block.keys[row, :, :asked]
                asking = order[~tokens.frozen[:asked]]
                attended = Attended(order, keys, asking, output.queries[row, :, : len(asking)], output.scale)
            yield Node(node.prompt, tokens, node.waiting, node.prefix, node.earlier, attended)


def first_logits(decoder: Decoder, prefilled: Prefilled) -> Tensor:
    """Returns the logits of each path's first new token."""
    return decoder.logits(torch.stack([states[-1] for states in prefilled.last_states]))
