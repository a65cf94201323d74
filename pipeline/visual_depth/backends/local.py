"""A model in this process, whoever runs its layers: our engine, or stock `generate`."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from PIL.Image import Image

from visual_depth.backends.backend import Timing
from visual_depth.backends.cascade import answered
from visual_depth.backends.engine.chat import Chat, context_of
from visual_depth.backends.engine.weights import some_signs
from visual_depth.backends.hooks import Hooks, VisionCache
from visual_depth.backends.stopwatch import time_replies
from visual_depth.families.family import Family
from visual_depth.methods.baselines import Downscale, Resolution
from visual_depth.methods.method import Method
from visual_depth.methods.suits import check_suits
from visual_depth.requests import Greedy, Reply, Request, Turn
from visual_depth.store.identity import RESIDUAL, Identity, dtype_name, is_superseded, pinned


class LocalModel:
    layers = 0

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
    ) -> None:
        """`origin` says where the weights came from, and `options` how they and the processor were loaded."""
        self.model, self.processor, self.family = model.eval().requires_grad_(False), processor, family
        self.budget, self.origin, self.options = budget, origin, options
        self.on_progress: Callable[[float], object] = lambda done: None
        self.hooks, self._warm = Hooks(), set[Method]()
        self.chat = Chat(processor, image_options, family, context_of(model.config))
        self.signature = _signature(model)
        ends = model.generation_config.eos_token_id
        ends = processor.tokenizer.eos_token_id if ends is None else ends
        self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends)
        self.take_apart()

    def take_apart(self) -> None:
        """Sets up whatever a subclass runs the model with."""

    def keep_features_in(self, cache: VisionCache) -> None:
        """Has it look up the vision tower's output in `cache`, if it runs the tower apart."""
        self.hooks.vision_cache = cache

    def answer(self, requests: Iterable[Request]) -> Iterator[dict[Request, Reply]]:
        raise NotImplementedError

    def time(self, request: Request, methods: Iterable[Method]) -> dict[Method, Timing]:
        methods, text = list(methods), replace(request.turn, images=())
        # A first reply packs the weights, and may load some. One without its images does that in a moment.
        with patch.object(self, "on_progress", lambda done: None):
            for method in set(methods) - self._warm:
                answered(self.answer, [Request(text, method, Greedy(2))], self.layers)
                self._warm.add(method)
            return time_replies(self, request, methods)

    def replies(self, requests: Sequence[Request]) -> list[Reply]:
        self.prepare(request.method for request in requests)
        return answered(self.answer, requests, self.layers)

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

    def is_portable(self, method: Method) -> bool:
        return type(method) is Downscale or (
            type(method) is Resolution and self.chat.shrinks_by_fixed_lines(method.scale)
        )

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
    """Tells models apart by a sample of every weight, wherever they are stored and in any dtype."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(some_signs(weight, 64).to("cpu", torch.int8).numpy().tobytes())
    return digest.hexdigest()[:20]
