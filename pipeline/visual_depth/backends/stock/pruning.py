"""Handing a stock decoder only the tokens that a setting keeps.

Each prompt of a batch is encoded as in a study. The model is then called without its pixels, on the columns that stay,
and its decoder is given their states in place of the placeholders'.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.encoder import Encoder, Prompt
from visual_depth.backends.engine.guard import guarded
from visual_depth.backends.engine.seen import SeenInPrefill
from visual_depth.backends.hooks import Hooks
from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.families.flops import DecoderShape
from visual_depth.methods.method import Method
from visual_depth.methods.suits import steps_of, view_of
from visual_depth.methods.tokens import Tokens

BY_TOKEN = ("input_ids", "token_type_ids", "mm_token_type_ids")
SHORTENED = "_visual_depth_shortened"


@dataclass(frozen=True)
class _PrunedBatch:
    """A batch's prompts as the decoder gets them, padded on the left. Each tensor is [rows, tokens, ...]."""

    tokens: Tokens
    columns: Tensor
    """The column in which each token stood in the given batch."""
    visible: Tensor
    next_positions: Tensor
    given_length: int

    def rows_for(self, batch: int) -> Tensor:
        """Returns the prompt of each row of a larger `batch`, since beams and repeated samples multiply the rows."""
        return torch.arange(len(self.columns)).repeat_interleave(batch // len(self.columns))


class PrunedPrompt(NamedTuple):
    """One prompt's tokens, after a setting's steps."""

    tokens: Tokens
    visible: Tensor
    next_position: int
    scoring_flops: int


class TokenPruner:
    """Prunes the prompts of a stock model before its decoder."""

    def __init__(self, model: Any, processor: Any, family: Family, hooks: Hooks, cache_prefix: str = "") -> None:
        self._model, self._family = model, family
        self.decoder = Decoder(model, family)
        self.encoder = Encoder(model, processor, family, self.decoder, hooks, cache_prefix)
        self._batch: ContextVar[_PrunedBatch | None] = ContextVar("pruned_batch", default=None)

    def prune(self, prompt: Prompt, setting: Method, counted: bool = False) -> PrunedPrompt:
        tokens, flops = prompt.tokens, prompt.tower_attention.flops if prompt.tower_attention else 0
        for step in steps_of(setting, len(self.decoder.layers)):
            seen = SeenInPrefill(step, self.decoder, prompt, tokens, None, {0: prompt.tokens})
            tokens, more = guarded(step, tokens, seen, setting, counted)
            flops += more
        if tokens.frozen.any():
            raise _refusal("cannot freeze tokens")
        visible = torch.ones(len(tokens), dtype=torch.bool)
        if hides_tokens(self._family, self.decoder.shape):
            visible, tokens = torch.isin(prompt.tokens.order, tokens.order), _with_gaps(tokens, prompt.tokens.order)
        return PrunedPrompt(tokens, visible, prompt.next_position, flops)

    @contextmanager
    def applied(self, setting: Method) -> Iterator[None]:
        """Applies a setting to every call of the model that has pixels."""
        model = self._model
        with (
            patch.object(model, "generate", self._pruning(model.generate, setting)),
            patch.object(model, "forward", self._pruning(model.forward, setting)),
            self.hooked(),
        ):
            yield

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with (
            self._model.model.register_forward_pre_hook(self._shorten, with_kwargs=True),
            self.decoder.module.register_forward_pre_hook(self._fill, with_kwargs=True),
        ):
            yield

    @contextmanager
    def feeding(self, prompts: Sequence[PrunedPrompt], columns: list[Tensor], given_length: int) -> Iterator[None]:
        """Gives these prompts to the next call of a `hooked` model.

        Their tokens stand in those `columns` of its ids.
        """
        levels = max(each.tokens.late.shape[1] for each in prompts)
        rows = [
            each.replace(late=torch.nn.functional.pad(each.late, (0, 0, 0, levels - each.late.shape[1])))
            for each, *_ in prompts
        ]
        tokens = Tokens(
            **{name: _padded([vars(each)[name] for each in rows], -(name == "image")) for name in vars(rows[0])}
        )
        visible, following = _padded([each.visible for each in prompts]), [each.next_position for each in prompts]
        token = self._batch.set(_PrunedBatch(tokens, _padded(columns), visible, torch.tensor(following), given_length))
        try:
            yield
        finally:
            self._batch.reset(token)

    def _pruning(self, stock: Callable[..., Any], setting: Method) -> Callable[..., Any]:
        @wraps(stock)
        def call(*args: Any, **given: Any) -> Any:
            if not self._batch.get() and getattr(_cache_in(given), SHORTENED, False):
                raise _refusal("cannot go on from the cache of an earlier call, which lacks the tokens that left")
            if given.get("pixel_values") is None:
                return stock(*args, **given)
            if given.get("pixel_values_videos") is not None:
                raise _refusal("takes no videos beside images")
            if (token_ids := args[0] if args else given.get("input_ids", given.get("inputs"))) is None:
                raise _refusal("needs `input_ids`")
            with self.feeding(*self._encoded(token_ids.cpu(), given, setting), token_ids.shape[1]):
                return stock(*args, **{name: value for name, value in given.items() if not name.startswith("pixel_")})

        return call

    def _encoded(
        self, token_ids: Tensor, given: Mapping[str, Any], setting: Method
    ) -> tuple[list[PrunedPrompt], list[Tensor]]:
        model, names, view = self._model, self._family.vision_inputs, view_of(setting, len(self.decoder.layers))
        real = torch.ones_like(token_ids) if (mask := given.get("attention_mask")) is None else mask.cpu()
        counts = (token_ids == model.config.image_token_id).sum(1).tolist()
        pixels = {name: given[name] if "pixel" in name else given[name].cpu() for name in names if name in given}
        prompts, columns = [], []
        for ids, is_real, own in zip(token_ids, real > 0, self._family.by_prompt(model, pixels, counts), strict=True):
            has_images = model.config.image_token_id in ids
            inputs = {"input_ids": ids[is_real][None]} | (own if has_images else {})
            with torch.no_grad():
                prompt = self.encoder(inputs, view, self.encoder.run_tower(inputs, view) if has_images else None)
            prompts.append(self.prune(prompt, setting))
            columns.append(is_real.nonzero()[prompts[-1].tokens.order, 0])
        return prompts, columns

    def _shorten(
        self, _: Any, args: Sequence[Any], given: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]] | None:
        if not (pruned := self._batch.get()):
            return None
        if args:
            args, given = args[1:], given | {"input_ids": args[0]}
        token_ids, mask, cache = given["input_ids"], given.get("attention_mask"), _cache_in(given)
        rows, cached = pruned.rows_for(len(token_ids)), cache.get_seq_length() if cache is not None else 0
        # Of the tokens after the prompt, those that the cache holds, and all of them.
        done = cached and cached - pruned.columns.shape[1]
        written = done + token_ids.shape[1] - (0 if cached else pruned.given_length)
        is_plain = mask is None or (torch.is_tensor(mask) and mask.shape == (len(rows), pruned.given_length + written))
        if min(done, written) < 0 or not is_plain:
            raise _refusal("needs each prompt whole, and the default cache")
        positions = (pruned.next_positions[rows, None] + torch.arange(done, written))[..., None]
        positions = positions.expand(-1, -1, pruned.tokens.positions.shape[2])
        if not cached:
            positions = torch.cat([pruned.tokens.positions[rows], positions], 1)
            later = torch.arange(pruned.given_length, token_ids.shape[1]).expand(len(rows), -1)
            columns = torch.cat([pruned.columns[rows], later], 1).to(token_ids.device)
            given |= {name: given[name].gather(1, columns) for name in BY_TOKEN if given.get(name) is not None}
        if cache is not None:
            setattr(cache, SHORTENED, True)
        given["attention_mask"] = torch.nn.functional.pad(pruned.visible[rows], (0, written), value=1).to(token_ids)
        given["position_ids"] = positions.permute(2, 0, 1).squeeze(0).to(token_ids.device)
        return args, given

    def _fill(self, _: Any, args: Sequence[Any], given: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]] | None:
        cache = _cache_in(given)
        if not (pruned := self._batch.get()) or (cache is not None and cache.get_seq_length()):
            return None
        embedded = given["inputs_embeds"]
        tokens = pruned.tokens.map(lambda field: field[pruned.rows_for(len(embedded))])
        given["inputs_embeds"] = torch.cat([tokens.states.to(embedded), embedded[:, tokens.order.shape[1] :]], 1)
        if tokens.late.shape[2]:
            given["visual_pos_masks"] = torch.nn.functional.pad(
                tokens.is_image, (0, embedded.shape[1] - tokens.order.shape[1])
            )
            given["deepstack_visual_embeds"] = list(tokens.late[tokens.is_image].unbind(1))
        return args, given


def hides_tokens(family: Family, shape: DecoderShape) -> bool:
    """Returns whether a stock decoder must mask dropped tokens, since in the engine a window still counts them."""
    return any(shape.windows) and not family.why_no_decoder_steps


def _refusal(reason: str) -> InputError:
    return InputError(f"a model with a setting applied {reason}")


def _cache_in(given: Mapping[str, Any]) -> Any:
    """Returns the KV cache among a call's arguments. Transformers has had two names for it."""
    return given.get("cache", given.get("past_key_values"))


def _with_gaps(tokens: Tokens, order: Tensor) -> Tokens:
    """Returns the tokens with a row for each of `order`. Where a token has left, the next one stands in."""
    return tokens.map(lambda field: field[torch.searchsorted(tokens.order, order)]).replace(order=order)


def _padded(rows: list[Tensor], value: int = 0) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")
