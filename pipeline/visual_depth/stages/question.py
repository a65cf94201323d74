"""One sample put to the model in one form, and its outputs as rows of generations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase
from typing import Any

import torch
from PIL.Image import Image

from visual_depth.engine.encoder import Prompt
from visual_depth.engine.strategies import Greedy
from visual_depth.engine.vlm import Output
from visual_depth.errors import InputError
from visual_depth.spec.names import Form
from visual_depth.stages.cases import Case
from visual_depth.stages.shard import Shard
from visual_depth.store.parquet import Row
from visual_depth.tasks.prompts import REPLY_STARTS, prompt_for


@dataclass(frozen=True)
class Question:
    shard: Shard
    case: Case
    form: Form

    @property
    def wording(self) -> tuple[str, str]:
        """The user's text, and the start of the reply."""
        return prompt_for(self.case.sample, self.form, self.shard.settings["prompt"]), REPLY_STARTS.get(self.form, "")

    @cached_property
    def prompt(self) -> Prompt:
        return self.showing(self.case.images)

    def showing(self, images: Sequence[Image]) -> Prompt:
        encoder = self.shard.vlm.encoder
        try:
            return encoder(images, *self.wording)
        except InputError as error:
            raise InputError(f"sample '{self.case.sample.id}': {error}") from None

    @property
    def greedy(self) -> Greedy:
        return Greedy(1 if self.form == "letter" else self.shard.settings["max_new_tokens"])

    def row(self, output: Output, base: Output, **keys: Any) -> Row:
        settings, sample = self.shard.settings, self.case.sample
        log_probabilities = output.first_logits.double().log_softmax(-1)
        log_ratios = log_probabilities - base.first_logits.double().log_softmax(-1)
        if log_ratios.isnan().any():
            raise InputError(f"sample '{sample.id}': the logits are not finite; use bfloat16 or float32")
        return {
            **{key: settings[key] for key in ("model", "dataset", "task")},
            "sample": sample.id,
            "image": self._image_key,
            "form": self.form,
            "truth": sample.truth,
            "choices": sample.choices,
            "text": output.text,
            "token_ids": output.token_ids,
            "image_tokens": self.prompt.image_tokens,
            "text_tokens": self.prompt.text_tokens,
            "new_tokens": min(len(output.token_ids) + 1, self.greedy.max_new_tokens),
            "first_token_kl": max(0.0, float(log_probabilities.exp() @ log_ratios)),
            **(self._likeliest_letter(log_probabilities.exp()) if self.form == "letter" else {}),
            **keys,
        }

    @cached_property
    def _image_key(self) -> str:
        return self.case.sample.image_key

    @cached_property
    def _letter_tokens(self) -> dict[str, list[int]]:
        """Each letter's tokens, bare and after a space, as byte-level and SentencePiece vocabularies spell it."""
        token_id = self.shard.vlm.processor.tokenizer.backend_tokenizer.token_to_id
        return {
            letter: [found for space in ("", "Ġ", "▁") if (found := token_id(space + letter)) is not None]
            for letter in ascii_uppercase[: len(self.case.sample.choices)]
        }

    def _likeliest_letter(self, probabilities: torch.Tensor) -> Row:
        masses = {letter: float(probabilities[tokens].sum()) for letter, tokens in self._letter_tokens.items()}
        letter = max(masses, key=masses.__getitem__)
        token = max(self._letter_tokens[letter], key=lambda token: float(probabilities[token]))
        return {"text": letter, "token_ids": [token], "letter_mass": sum(masses.values())}
