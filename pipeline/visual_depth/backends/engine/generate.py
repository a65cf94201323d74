"""Answering requests, a batch at a time. All of the engine's text is generated here."""

import math
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from string import ascii_uppercase
from typing import Any, NamedTuple

import torch
from torch import Tensor

from visual_depth.backends.cascade import answered
from visual_depth.backends.engine.adapters import stored_adapter
from visual_depth.backends.engine.batching import Batcher, Entry, Processed, one_ahead
from visual_depth.backends.engine.decoding_loop import decode_replies
from visual_depth.backends.engine.encoder import Prompt, TowerOutputs
from visual_depth.backends.engine.engine import Engine
from visual_depth.backends.engine.prefill import Path, first_logits, prefill
from visual_depth.backends.engine.states import base_states
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import View
from visual_depth.methods.suits import steps_of
from visual_depth.requests import Adapter, Greedy, Letter, Reply, Request, Turn

Replies = dict[Request, Reply]
# Rows of the vocabulary that are held in float64 at a time.
ROWS_AT_ONCE = 32
# A batch's replies end together. So that progress shows before that, this much of one is done once its image is seen.
TOWERS_SHARE = 0.6


def generate(engine: Engine, requests: Iterable[Request], keep_logits: bool = False) -> Iterator[Replies]:
    """Yields each distinct request's reply, in the batch that finished it."""
    requests = list(requests)
    assert not any(request.method.passes for request in requests), "a cascade is answered through its passes"
    wanted = dict.fromkeys(requests)
    # Base's first logits come first, and are kept for the divergences of later batches.
    references = [Request(each.reference, Cut(engine.layers), Greedy(1)) for each in wanted if each.reference]
    passes: dict[tuple[Adapter | None, int], list[Request]] = defaultdict(list)
    for request in dict.fromkeys([*references, *wanted]):
        passes[request.adapter, request.replica].append(request)

    batcher = Batcher(engine)
    runner = _BatchRunner(engine, batcher, set(references), wanted, keep_logits)
    for (adapter, _), own in passes.items():
        with stored_adapter(engine, adapter.folder, {each.method for each in own}) if adapter else nullcontext():
            for batch in one_ahead(batcher.batches(own), engine.model.device):
                for replies in runner.run_or_split(batch):
                    yield {request: reply for request, reply in replies.items() if request in wanted}


def replies_to(engine: Engine, requests: Sequence[Request], keep_logits: bool = False) -> list[Reply]:
    engine.prepare(request.method for request in requests)
    return answered(partial(engine.routed, keep_logits=keep_logits), requests, engine.layers)


class _BatchRunner:
    """Runs batches of requests, and keeps base's first logits for the KL divergences of later ones."""

    def __init__(
        self, engine: Engine, batcher: Batcher, references: set[Request], wanted: Container[Request], keep_logits: bool
    ) -> None:
        self._wanted = wanted
        self._engine, self._batcher, self._references, self._keep_logits = engine, batcher, references, keep_logits
        self._base_logits: dict[Turn, Tensor] = {}

    def run_or_split(self, batch: Sequence[Entry]) -> Iterator[Replies]:
        """Runs the batch whole, or each half of it if the device runs out of memory."""
        try:
            replies = self._run(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        else:
            yield replies
            return
        # Outside the handler, so that the failed attempt's tensors are free again.
        torch.cuda.empty_cache()
        self._batcher.budget = self._batcher.budget * 3 // 4
        yield from self.run_or_split(batch[: len(batch) // 2])
        yield from self.run_or_split(batch[len(batch) // 2 :])

    @torch.inference_mode()
    def _run(self, batch: Sequence[Entry]) -> Replies:
        engine, prompts, numbers = self._engine, self._prompts(batch), dict[Path, int]()
        path_of = {
            request: numbers.setdefault(Path(prompts[processed], request.method), len(numbers))
            for request, processed in batch
        }
        prefilled = prefill(engine.decoder, list(numbers), counted=engine.hooks.counts_flops)
        logits = first_logits(engine.decoder, prefilled)
        engine.hooks.on_first_token()
        asked = [(path, request.strategy) for request, path in path_of.items()]
        written = decode_replies(engine.decoder, engine.selectors, prefilled, logits, asked)

        engine.on_progress((1 - TOWERS_SHARE) * sum(request in self._wanted for request in path_of))
        kept = logits.cpu() if self._keep_logits else None
        replies = {}
        for (request, path), (parts, log_probabilities) in zip(path_of.items(), written, strict=True):
            prompt = prefilled.paths[path].prompt
            counts = prompt.image_tokens, prompt.text_tokens, prefilled.trace(path)
            texts = [engine.text_of(part) for part in parts]
            first = None if kept is None else kept[path]
            replies[request] = Reply(parts, texts, *counts, log_probabilities=log_probabilities, first_logits=first)
        return self._with_first_token(replies, {request: logits[path] for request, path in path_of.items()})

    def _prompts(self, batch: Sequence[Entry]) -> dict[Processed, Prompt]:
        engine, reads = self._engine, defaultdict[Processed, set[int]](set)
        for request, processed in batch:
            reads[processed].update(*(step.reads for step in steps_of(request.method, engine.layers)))
        # In no fixed order, so that jobs side by side fill the vision cache for each other instead of in step.
        alike: dict[int, dict[View, Processed]] = defaultdict(dict)
        for each in random.Random().sample(list(reads), len(reads)):
            alike[id(each.inputs)][each.view] = each
        prompts, wanted = {}, Counter(processed for request, processed in batch if request in self._wanted)
        in_batch: TowerOutputs | None = {} if engine.hooks.shares_images else None
        for views in alike.values():
            for view, prompt in engine.encoder.together(next(iter(views.values())).inputs, views, in_batch):
                prompts[views[view]] = prompt
                engine.on_progress(TOWERS_SHARE * wanted[views[view]])
        donors = {
            each: (engine.encoder(each.donor, each.view.plain), states)
            for each, states in reads.items()
            if each.donor and states
        }
        for each, states in zip(donors, base_states(engine.decoder, list(donors.values())), strict=True):
            prompts[each] = replace(prompts[each], donor_states=states)
        return prompts

    def _with_first_token(self, replies: Replies, logits: dict[Request, Tensor]) -> Replies:
        for request in self._references & logits.keys():
            self._base_logits[request.turn] = logits[request].clone()
        pairs = {each: (logits[each], self._base_logits[each.reference]) for each in replies if each.reference}
        for request, divergence in zip(pairs, divergences(list(pairs.values())), strict=True):
            replies[request] = replace(replies[request], first_token_kl=divergence)
        choices = {each: (logits[each], each.strategy.letters) for each in replies if isinstance(each.strategy, Letter)}
        letters = likeliest_letters(self._engine.processor.tokenizer, list(choices.values()))
        return replies | {
            each: letter.in_place_of(replies[each]) for each, letter in zip(choices, letters, strict=True)
        }


class LikeliestLetter(NamedTuple):
    letter: str
    token: int
    mass: float  # Of all the letters on offer together.
    probability: float

    def in_place_of(self, reply: Reply) -> Reply:
        log_probabilities = [math.log(max(self.probability, sys.float_info.min))]
        return replace(
            reply, parts=[[self.token]], texts=[self.letter], letter_mass=self.mass, log_probabilities=log_probabilities
        )


def divergences(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[float]:
    """Returns KL(first ‖ second) for each pair of logits."""
    found = []
    for start in range(0, len(pairs), ROWS_AT_ONCE):
        rows = zip(*pairs[start : start + ROWS_AT_ONCE], strict=True)
        own, reference = (torch.stack(side).double().log_softmax(-1) for side in rows)
        found.append((own.exp() * (own - reference)).sum(-1).clamp(min=0))
    return torch.cat(found).tolist() if found else []


def likeliest_letters(tokenizer: Any, asked: Sequence[tuple[Tensor, str]]) -> list[LikeliestLetter]:
    """Returns the likeliest letter for each pair of logits and letters on offer."""
    if not asked:
        return []
    # A letter is spelt bare or after a space, which byte-level and SentencePiece vocabularies write differently.
    token_id = tokenizer.backend_tokenizer.token_to_id
    spellings = [
        (letter, token)
        for letter in ascii_uppercase
        for space in ("", "Ġ", "▁")
        if (token := token_id(space + letter)) is not None
    ]
    tokens = torch.tensor([token for _, token in spellings], device=asked[0][0].device)
    probabilities = [
        torch.stack([logits for logits, _ in asked[start : start + ROWS_AT_ONCE]]).double().softmax(-1)[:, tokens]
        for start in range(0, len(asked), ROWS_AT_ONCE)
    ]
    found = []
    for (_, letters), row in zip(asked, torch.cat(probabilities).tolist(), strict=True):
        by_letter: dict[str, dict[int, float]] = {letter: {} for letter in letters}
        for (letter, token), probability in zip(spellings, row, strict=True):
            by_letter.get(letter, {})[token] = probability
        masses = {letter: sum(each.values()) for letter, each in by_letter.items()}
        best = max(masses, key=masses.__getitem__)
        token = max(by_letter[best], key=by_letter[best].__getitem__)
        found.append(LikeliestLetter(best, token, sum(masses.values()), masses[best]))
    return found
