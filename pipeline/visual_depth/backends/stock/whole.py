"""The backend for any model that transformers can load, which runs whole, in batches."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from visual_depth.backends.backend import billed_tokens
from visual_depth.backends.engine.attention import without_cudnn
from visual_depth.backends.engine.chat import Inputs, batched
from visual_depth.backends.engine.generate import likeliest_letters
from visual_depth.backends.engine.instruments import check_finite
from visual_depth.backends.local import LocalModel
from visual_depth.data.images import pattern
from visual_depth.errors import InputError
from visual_depth.families.flops import Bill, Trace
from visual_depth.files import digest_of
from visual_depth.methods.method import Method
from visual_depth.requests import Greedy, Letter, Reply, Request, Turn

MOST_ROWS, MOST_TOKENS = 16, 16_384
# Of a logit's error in a batch, as a share of their spread.
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.2}
KEPT_DEFAULTS = ("bos_token_id", "decoder_start_token_id")


@dataclass(frozen=True)
class BatchRow:
    """A request's prompt, ready for a batch."""

    request: Request
    inputs: Inputs
    trace: Trace

    @property
    def tokens(self) -> int:
        return self.inputs["input_ids"].shape[1]

    @property
    def kind(self) -> Hashable:
        """A key that is equal for rows that can be batched, since only their text and their numbers of tiles differ."""
        shapes = {name: part.shape[2:] for name, part in self.inputs.items()}
        return self.request.replica, *shapes.items()


class _LogitsRecorder:
    """A logits processor that records the first logits, and each step's highest log-probability."""

    def __init__(self, on_first_token: Callable[[], object]) -> None:
        self.log_probabilities: list[Tensor] = []
        self._on_first_token = on_first_token

    def __call__(self, written: Tensor, logits: Tensor) -> Tensor:
        if not self.log_probabilities:
            self._on_first_token()
            self.first = logits.clone()
        self.log_probabilities.append(logits.log_softmax(-1).amax(-1).cpu())
        return logits


class StockModel(LocalModel):
    """A model that answers through stock `generate`."""

    def set_up(self) -> None:
        # A checkpoint's own defaults would fill whatever a call leaves unset, and make greedy decoding something else.
        own, tokenizer = self.model.generation_config, self.processor.tokenizer
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token_id = self.end_tokens[0]
        kept = {name: getattr(own, name) for name in KEPT_DEFAULTS}
        self.model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=self.end_tokens, pad_token_id=tokenizer.pad_token_id, **kept
        )

    def row(self, request: Request) -> BatchRow:
        inputs = self.chat(request.turn, request.method.image_steps(), _longest(request))
        shapes = digest_of({name: list(part.shape) for name, part in inputs.items()})
        return BatchRow(request, inputs, Trace([], [], bill=Bill(inputs["input_ids"].shape[1], 0, shapes)))

    def feeding(self, rows: Sequence[Any]) -> AbstractContextManager[object]:
        """Returns a context that stays open while `generate` runs on these rows."""
        return nullcontext()

    def answer_itself(self, requests: Sequence[Request], keep_logits: bool) -> Iterator[dict[Request, Reply]]:
        waiting: dict[Hashable, list[BatchRow]] = {}
        for request in dict.fromkeys(requests):
            if request.adapter or type(request.strategy) not in (Greedy, Letter):
                raise InputError("this model runs through stock `generate`, which gives only greedy replies here")
            row = self.row(request)
            (rows := waiting.setdefault(row.kind, [])).append(row)
            held = [each for own in waiting.values() for each in own]
            if len(rows) == MOST_ROWS or len(held) * max(each.tokens for each in held) > MOST_TOKENS:
                yield from self._run_or_split(waiting.pop(max(waiting, key=lambda kind: len(waiting[kind]))))
        for rows in waiting.values():
            yield from self._run_or_split(rows)

    def _run_or_split(self, rows: Sequence[BatchRow]) -> Iterator[dict[Request, Reply]]:
        """Runs one batch, or each half of it if the model cannot take a batch or the device runs out of memory."""
        if len(rows) == 1 or self._takes_batches:
            try:
                replies = self._replies(rows)
            except torch.OutOfMemoryError:
                if len(rows) == 1:
                    raise
            else:
                self.on_progress(len(rows))
                yield replies
                return
        yield from self._run_or_split(rows[: len(rows) // 2])
        yield from self._run_or_split(rows[len(rows) // 2 :])

    @cached_property
    def _takes_batches(self) -> bool:
        """Whether two unlike prompts give the same logits together and alone. Some models mishandle padding."""
        turns = [Turn((pattern(320, 240),), "What is this?" * repeats) for repeats in (1, 4)]
        rows = [self.row(Request(turn, Method(), Greedy(2))) for turn in turns]
        alone = torch.cat([self._early_logits([row]) for row in rows])
        try:
            return _difference(self._early_logits(rows), alone) <= TOLERANCES[self.model.dtype]
        except (RuntimeError, ValueError, IndexError):
            return False

    def difference_from_stock(self, turn: Turn) -> float:
        """Returns how far base's logits are from those that `generate` gives for the processor's own output."""
        request = Request(turn, Method(), Greedy(2))
        own, plain = self.row(request), StockModel.row(self, request)
        with self.checking_features(own):
            expected = self._early_logits([plain])
        return _difference(self._early_logits([own]), expected)

    def checking_features(self, row: Any) -> AbstractContextManager[object]:
        """Returns a context that stays open while the self-check runs the stock model on this row's prompt."""
        return nullcontext()

    def _early_logits(self, rows: Sequence[BatchRow]) -> Tensor:
        """Returns two steps' logits, as [rows, 2, vocabulary]. The second follows a fixed token, so ties do no harm."""
        found = []

        def noted(written: Tensor, logits: Tensor) -> Tensor:
            found.append(logits.clone())
            return torch.zeros_like(logits).index_fill_(1, torch.tensor([filler], device=logits.device), 1)

        filler = next(
            token
            for token in self.processor.tokenizer.encode("1 2", add_special_tokens=False)
            if token not in self.end_tokens
        )
        self._generate(rows, noted, max_new_tokens=2)
        return torch.stack(found, 1)

    @torch.no_grad()
    def _generate(
        self, rows: Sequence[BatchRow], watcher: Callable[[Tensor, Tensor], Tensor], **lengths: int
    ) -> Tensor:
        side = "right" if self.model.config.is_encoder_decoder else "left"
        inputs = batched([row.inputs for row in rows], self.processor.tokenizer, side)
        with self.feeding(rows), without_cudnn():
            return self.model.generate(
                **inputs.to(self.model.device, self.model.dtype), **lengths, logits_processor=[watcher]
            )

    def _replies(self, rows: Sequence[BatchRow]) -> dict[Request, Reply]:
        steps = _LogitsRecorder(self.hooks.on_first_token)
        output = self._generate(rows, steps, max_new_tokens=max(_longest(row.request) for row in rows))
        written = output[:, -len(steps.log_probabilities) :].tolist()  # Not every model repeats the prompt.
        replies = {}
        for row, tokens, log_probabilities, first in zip(
            rows, written, torch.stack(steps.log_probabilities, 1), steps.first, strict=True
        ):
            tokens = tokens[: _longest(row.request)]
            tokens = tokens[: next((place for place, token in enumerate(tokens) if token in self.end_tokens), None)]
            log_probabilities = log_probabilities[: min(len(tokens) + 1, _longest(row.request))]
            check_finite(log_probabilities.to(self.model.dtype), "the logits")
            trace = replace(
                row.trace, bill=row.trace.bill and replace(row.trace.bill, output_tokens=len(log_probabilities))
            )
            reply = Reply(
                [tokens],
                [self.text_of(tokens)],
                *self._counts(row),
                trace,
                log_probabilities=log_probabilities.tolist(),
            )
            if isinstance(strategy := row.request.strategy, Letter):
                reply = likeliest_letters(self.processor.tokenizer, [(first, strategy.letters)])[0].in_place_of(reply)
            replies[row.request] = reply
        return replies

    def _counts(self, row: BatchRow) -> tuple[int | None, int | None]:
        """Returns the numbers of a row's image and text tokens, or None for both if they cannot be told apart."""
        if (placeholder := getattr(self.model.config, "image_token_id", None)) is None:
            return None, None
        return (images := int((row.inputs["input_ids"] == placeholder).sum())), row.tokens - images

    def costs(self, trace: Trace, new_tokens: int) -> Mapping[str, float]:
        return billed_tokens(trace)


def _difference(logits: Tensor, reference: Tensor) -> float:
    return float((logits - reference).nan_to_num().abs().max() / reference.nan_to_num(neginf=0).std())


def _longest(request: Request) -> int:
    return request.strategy.max_new_tokens if isinstance(request.strategy, Greedy) else 1
