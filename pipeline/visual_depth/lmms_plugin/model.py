"""Answers lmms-eval's requests with an export."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from lmms_eval.api.model import lmms
from PIL.Image import Image
from tqdm import tqdm

from visual_depth.backends.local import LocalModel
from visual_depth.data.benchmarks import UNSET_LENGTH
from visual_depth.data.prompts import without_placeholders
from visual_depth.errors import InputError
from visual_depth.export.exported import load_cut
from visual_depth.methods.method import Method
from visual_depth.requests import Beams, Greedy, Sampling, Turn
from visual_depth.scoring.answers import stopped


class Exported(lmms):
    def __init__(
        self, export: str, source: str | None = None, device: str = "auto", batch_size: int | str = 1, code: str = ""
    ) -> None:
        super().__init__()
        if not str(batch_size).isdecimal() or int(batch_size) < 1:
            raise InputError(f"--batch_size is a whole number above 0, not '{batch_size}'")
        self.batch_size = int(batch_size)
        self._seed = torch.initial_seed()  # lmms-eval has set it from --seed.
        self._repeats: Counter[tuple[str, str]] = Counter()
        self._model = load_cut(str(export), source=source, device=device, code=code or ())

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        replies: list[str] = []
        for start in tqdm(range(0, len(requests), self.batch_size), desc="Model Responding"):
            batch = [request.args for request in requests[start : start + self.batch_size]]
            texts = self._replies([self._asked(*each) for each in batch])
            replies += [
                stopped(text, options.get("until")) for text, (_, options, *_) in zip(texts, batch, strict=True)
            ]
        return replies

    def _replies(self, asked: list[tuple[Turn, Greedy]]) -> list[str]:
        try:
            return self._model.replies(asked)
        except InputError:  # Measuring a prompt processes its images again, so it waits until one does not fit.
            if (fitted := [(turn, self._fitted(turn, strategy)) for turn, strategy in asked]) == asked:
                raise
        return self._model.replies(fitted)

    def _fitted(self, turn: Turn, strategy: Greedy) -> Greedy:
        """Lowers a strategy's token limit to fit the context. A task's limit may be more than a small model allows."""
        model = self._model
        costliest = passes.second or Method() if (passes := model.method.passes) else model.method
        if not isinstance(model._backend, LocalModel):
            return strategy
        chat, steps = model._backend.chat, tuple(costliest.image_steps())
        tokens = chat(replace(turn, system=model._wording.system), steps)["input_ids"].shape[1]
        return replace(strategy, max_new_tokens=min(strategy.max_new_tokens, chat.context - tokens + 1))

    def _asked(
        self, prompt: str, options: Mapping[str, Any], doc_to_visual: Any, doc_id: int, task: str, split: str
    ) -> tuple[Turn, Greedy]:
        name, images = f"document {doc_id} of '{task}'", doc_to_visual(self.task_dict[task][split][doc_id]) or ()
        if not all(isinstance(image, Image) for image in images):
            raise InputError(f"{name} shows something other than images, such as a video")
        self._repeats[name, prompt] += 1  # A repeat is the same request again, and must be another sample.
        seed = f"{self._seed}/{name}/{self._repeats[name, prompt]}"
        return Turn(tuple(images), without_placeholders(prompt, len(images)), name=name), _strategy(options, seed)

    def loglikelihood(self, requests: Sequence[Any]) -> Any:
        raise InputError("an export writes replies, so it cannot run a task that scores likelihoods")

    def generate_until_multi_round(self, requests: Sequence[Any]) -> Any:
        raise InputError("an export answers one turn, so it cannot run a task of several rounds")


def _strategy(options: Mapping[str, Any], seed: str) -> Greedy:
    length, temperature = options.get("max_new_tokens") or UNSET_LENGTH, options.get("temperature") or 0
    if temperature and options.get("do_sample", True):
        return Sampling(length, seed, temperature, options.get("top_k") or None, options.get("top_p") or 1.0)
    return Beams(length, width) if (width := options.get("num_beams") or 1) > 1 else Greedy(length)
