"""The backend for a model in this process, whether our engine or stock `generate` runs its layers."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
from PIL.Image import Image

from visual_depth.backends.backend import Timing
from visual_depth.backends.cascade import answered
from visual_depth.backends.engine.chat import Chat, context_of
from visual_depth.backends.engine.tuning import int8_tower
from visual_depth.backends.engine.weights import some_signs
from visual_depth.backends.hooks import Hooks, VisionCache
from visual_depth.backends.stopwatch import time_batch, time_replies
from visual_depth.errors import InputError
from visual_depth.families.checkpoint import version_of
from visual_depth.families.family import Family
from visual_depth.families.flops import DecoderShape
from visual_depth.files import digest_of
from visual_depth.methods.baselines import Downscale, Dpi, Resolution
from visual_depth.methods.method import Method, Variant
from visual_depth.methods.suits import check_suits, single_passes
from visual_depth.methods.variants import LoadOptions, why_no_variant
from visual_depth.requests import Greedy, Reply, Request, Turn
from visual_depth.store.identity import RESIDUAL, Identity, dtype_name, is_superseded, pinned


class LocalModel:
    """A loaded model as a backend. A setting with other weights is answered by a sibling, which it loads and keeps."""

    layers, in_flight = 0, 4

    def __init__(
        self,
        model: Any,
        processor: Any,
        family: Family,
        image_options: Mapping[str, Any],
        budget: int | None,
        *,
        origin: Mapping[str, Any] = {},
        options: Mapping[str, Any] = {},
        variant: Variant = Variant(),  # noqa: B008 - it is frozen
        hooks: Hooks | None = None,
    ) -> None:
        """Takes the `origin` of the weights, and the `options` with which they and the processor were loaded.

        A sibling is told which `variant` of base it is, and shares base's `hooks`.
        """
        self.model, self.processor, self.family = model.eval().requires_grad_(False), processor, family
        self.budget, self.origin, self.options = budget, origin, options
        self.on_progress: Callable[[float], object] = lambda done: None
        self.hooks, self._warm, self._warm_towers = hooks or Hooks(), set[Method](), set[Variant]()
        self.variant, self._siblings = variant, dict[Variant, LocalModel]()
        tower = [variant.model and variant.model.pinned, variant.dtype]
        self.cache_prefix = f"{digest_of(tower)}-" if any(tower) else ""
        """The start of its keys in the vision cache. It is empty if it has base's tower."""
        self.chat = Chat(processor, image_options, family, context_of(model.config))
        self.signature = _signature(model)
        ends = model.generation_config.eos_token_id
        ends = processor.tokenizer.eos_token_id if ends is None else ends
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends)
        self.set_up()

    def set_up(self) -> None:
        """Sets up whatever a subclass runs the model with."""

    def keep_features_in(self, cache: VisionCache) -> None:
        """Makes the model look up the vision tower's output in `cache`, if it runs the tower separately."""
        self.hooks.vision_cache = cache

    def answer(self, requests: Iterable[Request]) -> Iterator[dict[Request, Reply]]:
        return self.routed(requests)

    def answer_itself(self, requests: Sequence[Request], keep_logits: bool) -> Iterator[dict[Request, Reply]]:
        """Answers requests whose settings run on this model's own weights."""
        raise NotImplementedError

    def routed(self, requests: Iterable[Request], keep_logits: bool = False) -> Iterator[dict[Request, Reply]]:
        """Has each request answered by the model whose weights its setting names, and yields the batches."""
        groups: dict[Variant, list[Request]] = defaultdict(list)
        checked = set[Variant]()
        for request in requests:
            if (variant := request.method.model_variant()) and request.adapter:
                raise InputError(f"{request.method.label} cannot take an adapter, which is trained on base's weights")
            if variant and variant not in checked:
                self.prepare([request.method])
                checked.add(variant)
            groups[variant.to_load].append(request)
            self._warm_towers.update([variant] if request.turn.images else [])
        for variant, own in groups.items():
            model = self if variant == self.variant else self._sibling(variant)
            if any(each.tower and each.to_load == variant for each in checked):
                int8_tower(model.model, model.family)  # Now, so that no timed pass of the tower includes it.
            if model is self:
                yield from self.answer_itself(own, keep_logits)
            else:
                yield from model._answer_as_sibling(own, keep_logits)

    def _sibling(self, variant: Variant) -> "LocalModel":
        from visual_depth.backends.loading import load_variant  # It imports this module.

        if variant not in self._siblings:
            # At the commit that base has, which its branch may since have left.
            base, version = self._load_options, version_of(**self.origin)
            base = base._replace(revision=version.get("revision"), base_revision=version.get("base_revision"))
            sibling = load_variant(base, variant, self.hooks)
            sibling.budget, sibling.on_progress = self.budget, lambda done: self.on_progress(done)
            self.hooks.on_load(sibling)
            self._siblings[variant] = sibling
        return self._siblings[variant]

    def _answer_as_sibling(self, requests: Sequence[Request], keep_logits: bool) -> Iterator[dict[Request, Reply]]:
        """Answers without a `first_token_kl`, which would take a pass of base, and notes in each trace what ran."""
        asked: dict[Request, list[Request]] = defaultdict(list)
        for request in requests:
            asked[replace(request, reference=None)].append(request)
        decoder = DecoderShape.of(self.family.decoder(self.model).config).to_json() if self.variant.model else None
        for batch in self.answer_itself(list(asked), keep_logits):
            replies: dict[Request, Reply] = {}
            for request, reply in batch.items():
                trace = reply.trace and replace(reply.trace, decoder=decoder, value_bytes=self.model.dtype.itemsize)
                replies |= dict.fromkeys(asked[request], replace(reply, trace=trace))
            yield replies

    @property
    def _load_options(self) -> LoadOptions:
        device = self.model.device.type
        return LoadOptions(**self.origin, **self.options, dtype=dtype_name(self.model.dtype), device=device)

    def time(self, request: Request, methods: Iterable[Method]) -> dict[Method, Timing]:
        with self._warmed_up(request.turn, methods := list(methods)):
            return time_replies(self, request, methods)

    def time_under_load(self, requests: Sequence[Request], in_flight: int) -> dict[Request, Timing]:
        """Times one batch of so many requests, each of which waits for all of it."""
        with self._warmed_up(requests[0].turn, [requests[0].method]):
            return time_batch(self, requests[:in_flight])

    @contextmanager
    def _warmed_up(self, turn: Turn, methods: Iterable[Method]) -> Iterator[None]:
        # A first reply packs the weights, and may load some. Once the tower has run, one without images will do.
        with patch.object(self, "on_progress", lambda done: None):
            for method in set(methods) - self._warm:
                is_warm = {each.model_variant() for each in single_passes(method)} <= self._warm_towers
                first = Request(replace(turn, images=()) if is_warm else turn, method, Greedy(2))
                answered(self.answer, [first], self.layers)
                self._warm.add(method)
            yield

    def replies(self, requests: Sequence[Request]) -> list[Reply]:
        self.prepare(request.method for request in requests)
        return answered(partial(self.routed, keep_logits=True), requests, self.layers)

    def sweep(
        self,
        images: Sequence[Image],
        prompt: str,
        variants: Sequence[Method],
        max_new_tokens: int = 32,
        *,
        donor: Sequence[Image] = (),
    ) -> list[Reply]:
        """Returns the greedy reply to one user turn under each setting in `variants`, in order.

        A reply has `text`, `token_ids` and `log_probability`. `donor` is the other images that `wrong_donor` needs.
        """
        turn, greedy = Turn(tuple(images), prompt, donor=tuple(donor)), Greedy(max_new_tokens)
        return self.replies([Request(turn, method, greedy) for method in variants])

    def prepare(self, methods: Iterable[Method]) -> None:
        for method in methods:
            check_suits(method, self.family, self.layers)
            for variant in (each.model_variant() for each in single_passes(method)):
                # An export loads its variant alone, and then only the tower remains to be changed.
                variant = Variant(tower=variant.tower) if variant.to_load == self.variant else variant
                if variant and (reason := why_no_variant(variant, self._load_options)):
                    raise InputError(f"{method.label} does not suit this model: {reason}")

    def is_portable(self, method: Method) -> bool:
        if type(method) is Resolution:
            return self._shrinks_by_fixed_lines(method.scale)
        return type(method) in (Downscale, Dpi)

    @cached_property
    def _shrinks_by_fixed_lines(self) -> Callable[[float], bool]:
        return cache(self.chat.shrinks_by_fixed_lines)  # It processes a large image, and each round of a search asks.

    def text_of(self, token_ids: list[int]) -> str:
        return self.processor.tokenizer.decode(token_ids, skip_special_tokens=True).strip()

    @cached_property
    def identity(self) -> Identity:
        return {**pinned(**self.origin), **self.loaded_as, **self.fingerprints}

    @property
    def fingerprints(self) -> Identity:
        return {"signature": self.signature, "inputs": self.chat.fingerprint}

    @property
    def loaded_as(self) -> Identity:
        device = self.model.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        arithmetic = {"dtype": dtype_name(self.model.dtype), "device": name}
        if is_superseded(arithmetic):
            arithmetic[RESIDUAL] = dtype_name(self.residual_dtype)
        return {**self.options, **arithmetic}

    @property
    def residual_dtype(self) -> torch.dtype:
        """The dtype of the decoder's residual stream."""
        return self.model.dtype


def _signature(model: Any) -> str:
    """Hashes a sample of every weight, which tells models apart wherever they are stored and in any dtype."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(some_signs(weight, 64).to("cpu", torch.int8).numpy().tobytes())
    return digest.hexdigest()[:20]
