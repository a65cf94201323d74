"""Packing requests into batches that fit the memory budget, with their images processed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch

from visual_depth.backends.engine.chat import Inputs
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.engine import Engine
from visual_depth.backends.engine.token_selection import rows_of
from visual_depth.errors import InputError
from visual_depth.machine import available_memory
from visual_depth.methods.method import Method, View
from visual_depth.methods.suits import steps_of, view_of
from visual_depth.requests import Request, Turn

Item = TypeVar("Item")

# Near a thousand rows of a small model. Each step of a batch reads all the weights, even when few rows are left.
CPU_BUDGET = int(2.5 * 2**30)
SHARE_OF_FREE_CPU_MEMORY = 0.25
SHARE_OF_FREE_GPU_MEMORY = 0.7


@dataclass(frozen=True, eq=False)
class Processed:
    """The model's inputs for one turn under one view."""

    view: View
    inputs: Inputs
    donor: Inputs | None
    image_tokens: int

    @property
    def tokens(self) -> int:
        return self.inputs["input_ids"].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for inputs in (self.inputs, self.donor or {}) for part in inputs.values())


class Entry(NamedTuple):
    request: Request
    processed: Processed


def host_budget() -> int:
    return min(CPU_BUDGET, int(available_memory() * SHARE_OF_FREE_CPU_MEMORY))


def default_budget(decoder: Decoder) -> int:
    gpus = {weight.device for weight in decoder.module.parameters() if weight.is_cuda}
    if not gpus:
        return host_budget()
    free = min(
        torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        for gpu in gpus
    )
    return int(free * SHARE_OF_FREE_GPU_MEMORY)


class Batcher:
    """Groups requests into batches whose estimated memory fits a budget."""

    def __init__(self, engine: Engine) -> None:
        self.budget = engine.budget or default_budget(engine.decoder)
        self.pixel_budget = host_budget()
        """The limit on a batch's pixels, which stay on the host beside the next batch's, even with a GPU."""
        self._engine = engine
        self._shape, self._value_bytes = engine.decoder.shape, engine.decoder.dtype.itemsize
        # Samples share turns too: one's wrong image is another's own, and without images many are the same.
        self._in_use = WeakValueDictionary[tuple[Turn, View, int], Processed]()

    def batches(self, requests: Sequence[Request]) -> Iterator[list[Entry]]:
        """Yields batches.

        A sample's requests share the most, so they stay together unless they alone exceed the budget.
        """
        samples: dict[Turn, list[Request]] = defaultdict(list)
        for request in requests:
            samples[request.reference or request.turn].append(request)
        batch: list[Entry] = []
        held: dict[object, int] = {}
        total = pixels = 0
        for sample in samples.values():
            needs = [(entry, self._needs(entry)) for entry in self._processed(sample)]
            whole = sum({key: size for _, own in needs for key, size in own.items()}.values())
            for index, (entry, own) in enumerate(needs):
                more = sum(size for key, size in own.items() if key not in held) if index else whole
                is_full = entry.processed not in held and pixels + entry.processed.nbytes > self.pixel_budget
                if batch and (is_full or total + more > self.budget):
                    yield batch
                    batch, held, total, pixels = [], {}, 0, 0
                pixels += 0 if entry.processed in held else entry.processed.nbytes
                batch.append(entry)
                total += sum(size for key, size in own.items() if key not in held)
                held |= own
        if batch:
            yield batch

    def _processed(self, requests: Sequence[Request]) -> Iterator[Entry]:
        turns: dict[Turn, dict[Request, View]] = defaultdict(dict)
        for request in requests:
            turns[request.turn][request] = view_of(request.method, self._engine.layers)
        for views in turns.values():
            wanted = set(views.values())
            longest = max(map(self._engine.selectors.longest, {request.strategy for request in views}))
            shared: dict[object, tuple[Inputs, Inputs | None]] = {}
            for request, own in views.items():
                key = request.turn, (view := own.among(wanted)), longest
                if not (processed := self._in_use.get(key)):
                    if view.image_steps not in shared:
                        shared[view.image_steps] = self._inputs(request, view, longest)
                    inputs, donor = shared[view.image_steps]
                    is_image = inputs["input_ids"] == self._engine.model.config.image_token_id
                    self._in_use[key] = processed = Processed(view, inputs, donor, int(is_image.sum()))
                yield Entry(request, processed)

    def _inputs(self, request: Request, view: View, new_tokens: int) -> tuple[Inputs, Inputs | None]:
        """Returns the processed inputs of a request, and those with its donor's images."""
        chat, turn = self._engine.chat, request.turn
        try:
            inputs = chat(turn, view.image_steps, new_tokens)
        except InputError as error:
            if not view.image_steps:
                raise
            raise InputError(f"{request.method}: {error}") from error
        return inputs, chat.with_donor(turn, inputs, view.image_steps) if turn.donor else None

    def _needs(self, entry: Entry) -> dict[object, int]:
        """Returns the bytes that a request takes, keyed so that what requests share is counted once."""
        (request, processed), shape = entry, self._shape
        steps = self._engine.selectors.longest(request.strategy) - 1
        row = shape.cached_values([steps] * shape.layers) * self._value_bytes + 12 * shape.vocabulary
        state = processed.tokens * shape.width * self._value_bytes
        pixels = sum(part.nbytes for part in processed.inputs.values())
        shared = shape.cached_values([processed.tokens] * shape.layers) * self._value_bytes + 3 * state + pixels
        reads = {read for step in steps_of(request.method, shape.layers) for read in step.reads}
        return {
            processed: shared * (2 if processed.donor else 1),
            **{(processed, read): state * (2 if processed.donor else 1) for read in reads},
            (processed, request.method): self._branch_values(processed, request.method) * self._value_bytes,
            request: rows_of(request.strategy) * row,
        }

    def _branch_values(self, processed: Processed, method: Method) -> int:
        """Counts the values that a method holds alone: its KV cache from its first step on, and its state twice."""
        shape, images = self._shape, float(processed.image_tokens)
        steps, lengths = steps_of(method, shape.layers), [0.0] * (shape.layers + 1)
        for step in steps:
            images *= step.share_left
            lengths[step.after :] = [processed.tokens - processed.image_tokens + images] * len(lengths[step.after :])
        return int(2 * shape.key_width * sum(lengths[:-1]) + 2 * shape.width * max(lengths))


def one_ahead(items: Iterator[Item], device: torch.device) -> Iterator[Item]:
    """Makes the next item while the caller uses this one, so that a GPU does not wait for images to decode.

    On a CPU it does not. The thread would start OpenMP threads of its own, and with more of those than cores, all of
    them sleep after each operation, which halves the speed of decoding.
    """
    if device.type == "cpu":
        yield from items
        return
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
