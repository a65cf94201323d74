"""What the engine computes inside each layer, for each token of a path. The self-check reads it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from visual_depth.backends.engine.decode import DecodingBatch, Move
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.prefill import Path, first_logits, prefill

# In the order in which they are computed. Queries and keys are among them since some models have very large ones,
# whose last bit sways the attention.
VALUES = ("state", "queries", "keys", "attention", "logits")


class Place(NamedTuple):
    layers_before: int
    value: str

    def __str__(self) -> str:
        if self.value == "state":
            return f"state {self.layers_before}"
        return "the logits" if self.value == "logits" else f"the {self.value} of layer {self.layers_before + 1}"

    def rank(self) -> tuple[int, int]:
        return self.layers_before, VALUES.index(self.value)


class Recording(NamedTuple):
    values: dict[Place, Tensor]  # Each [the prompt's tokens that are present and then the fed ones, width].
    logits: Tensor  # After the prompt, and after each fed token.


@contextmanager
def watching(decoder: Decoder, visit: Callable[[Place, Tensor], Tensor]) -> Iterator[None]:
    """Whoever runs the decoder's modules, they go on with what `visit` returns for each value."""

    def before(place: Place, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return visit(place, args[0]), *args[1:]

    def after(place: Place, _: Any, __: Any, output: Any) -> Any:
        return (visit(place, output[0]), *output[1:]) if isinstance(output, tuple) else visit(place, output)

    with ExitStack() as hooks:
        for depth, reader in enumerate([*decoder.layers, decoder.module.norm]):
            hooks.enter_context(reader.register_forward_pre_hook(partial(before, Place(depth, "state"))))
        for depth, layer in enumerate(decoder.layers):
            own = layer.self_attn
            for value, module in {"queries": own.q_proj, "keys": own.k_proj, "attention": own}.items():
                hooks.enter_context(module.register_forward_hook(partial(after, Place(depth, value))))
        yield


@torch.inference_mode()
def record(decoder: Decoder, paths: Sequence[Path], fed: Sequence[int]) -> list[Recording]:
    """Prefills the paths together, and feeds them all the same tokens."""
    layers, numbers = len(decoder.layers), range(len(paths))
    values: list[dict[Place, list[Tensor]]] = [defaultdict(list) for _ in paths]
    unshared = {path.prompt: replace(path.prompt, opening=()) for path in paths}  # So that every token has its row.
    with _captured(decoder) as captured:
        prefilled = prefill(decoder, [Path(unshared[path.prompt], path.method) for path in paths])
    # Paths that share a node share its rows. A layer runs its nodes in the order in which it caches them.
    cache = prefilled.cache
    nodes = [list(zip(*at, strict=True)) for at in zip(cache.block_of.tolist(), cache.row_of.tolist(), strict=True)]
    for place in list(captured):
        node_of = nodes[place.layers_before]
        lengths = dict(sorted(zip(node_of, prefilled.counts[:, 0, place.layers_before].tolist(), strict=True)))
        rows = dict(zip(lengths, torch.cat(captured.pop(place)).split(list(lengths.values())), strict=True))
        for path in numbers:
            values[path][place].append(rows[node_of[path]])
    for path in numbers:
        values[path][Place(layers, "state")].append(prefilled.last_states[path].cpu())

    logits, batch = [first_logits(decoder, prefilled)], DecodingBatch(decoder, prefilled, numbers, len(fed))
    for token in fed:
        with _captured(decoder) as captured:
            step = batch.advance([Move(path, path, token) for path in numbers])
        logits.append(step.distinct[step.of_row])
        for place, (computed,) in captured.items():
            node_of = nodes[min(place.layers_before, layers - 1)]
            for path in numbers:  # Of those that share a node, the first in the batch is computed.
                row = min(step.of_row[other] for other in numbers if node_of[other] == node_of[path])
                values[path][place].append(computed[row : row + 1])
    return [
        Recording({place: torch.cat(own.pop(place)) for place in list(own)}, own_logits)
        for own, own_logits in zip(values, torch.stack(logits, 1), strict=True)
    ]


@contextmanager
def _captured(decoder: Decoder) -> Iterator[dict[Place, list[Tensor]]]:
    """Each call's [rows, width], kept off the GPU."""
    captured: dict[Place, list[Tensor]] = defaultdict(list)

    def keep(place: Place, value: Tensor) -> Tensor:
        captured[place].append(value.flatten(end_dim=-2).to("cpu", copy=True))
        return value

    with watching(decoder, keep):
        yield captured
