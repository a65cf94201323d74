"""Distilling base's replies into an adapter that runs under a method.

The reply goes through the prefill of inference.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor
from torch.nn.functional import cross_entropy

from visual_depth.backends.engine import prefill
from visual_depth.backends.engine.batching import default_budget
from visual_depth.backends.engine.chat import Inputs
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.encoder import Prompt
from visual_depth.backends.engine.engine import Engine
from visual_depth.config.sections import Training
from visual_depth.errors import InputError
from visual_depth.families.flops import TRAINING_STATES
from visual_depth.files import atomic
from visual_depth.methods.method import STOCK_VIEW, Method
from visual_depth.methods.suits import view_of
from visual_depth.requests import Turn

MAX_GRADIENT_NORM = 1.0

# For the method, and for base if that differs.
ExampleInputs = tuple[Inputs, Inputs | None]


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    target: list[int]  # Base's reply, with the end token if it wrote one.
    # What base is given, where the method edits the images and so has a `prompt` of its own.
    base_prompt: Prompt | None = None

    @classmethod
    def of(cls, engine: Engine, method: Method, inputs: ExampleInputs, target: list[int]) -> Self:
        own, base = inputs
        return cls(engine.encoder(own, view_of(method, engine.layers)), target, engine.encoder(base) if base else None)


def example_inputs(engine: Engine, method: Method, turn: Turn) -> ExampleInputs:
    """Does the processor's part of `Example.of`, which may run in another thread."""
    view = view_of(method, engine.layers)
    return engine.chat(turn, view.image_steps), None if view.plain == STOCK_VIEW else engine.chat(turn)


def target_logits(decoder: Decoder, examples: Sequence[Example], method: Method, room: float = math.inf) -> Tensor:
    """Returns the logits that predict each target token, example after example: [target tokens, vocabulary]."""
    is_stock = not (method.image_steps() or method.tower_steps())
    assert is_stock or all(each.base_prompt for each in examples), "make examples with Example.of"
    fed = [decoder.embed(torch.tensor(example.target[:-1], dtype=torch.long)) for example in examples]
    paths = [
        prefill.Path(example.prompt.followed_by(reply), method) for example, reply in zip(examples, fed, strict=True)
    ]
    last_states = prefill.prefill(decoder, paths, decoding=False, room=room).last_states
    predicting = [states[-len(example.target) :] for states, example in zip(last_states, examples, strict=True)]
    return decoder.logits(torch.cat(predicting))


@torch.inference_mode()
def end_token(engine: Engine, turn: Turn, written: list[int]) -> int:
    """Returns the token with which base ended a reply. Replies are stored without it, and a model may have several."""
    if len(ends := engine.end_tokens) == 1:
        return ends[0]
    logits = target_logits(engine.decoder, [Example(engine.encode(turn), [*written, ends[0]])], Method())
    return ends[int(logits[-1, ends].argmax())]


class Distiller:
    """Trains the adapter one optimiser step at a time, and can be saved and restored between steps."""

    def __init__(
        self, decoder: Decoder, adapted: Any, method: Method, settings: Training, seed: int, budget: int | None = None
    ) -> None:
        """Prepares training.

        `budget` is the bytes that it may use beside the weights, by default a share of what is free.
        """
        self._budget = budget or default_budget(decoder)
        self.losses: list[float] = []
        self._decoder, self._adapted = decoder, adapted.train()
        self._method, self._settings, self._seed = method, settings, seed
        self._weights = [weight for weight in adapted.parameters() if weight.requires_grad]
        self._optimiser = torch.optim.AdamW(self._weights, lr=settings.learning_rate, weight_decay=0, fused=True)

    def step(self, batch: Sequence[Example]) -> None:
        # Dropout is seeded by step, so a resumed run needs no saved generator.
        torch.manual_seed(hash((self._seed, len(self.losses))))
        tokens, at_once = sum(len(example.target) for example in batch), self._settings.micro_batch_size
        by_length = sorted(batch, key=lambda example: len(example.prompt.tokens) + len(example.target))
        shares = []
        for start in range(0, len(batch), at_once):
            share = self._summed_loss(by_length[start : start + at_once]) / tokens
            share.backward()
            shares.append(share.detach())
        loss = torch.stack(shares).sum()
        norm = torch.nn.utils.clip_grad_norm_(self._weights, MAX_GRADIENT_NORM)
        if not (loss.isfinite() and norm.isfinite()):
            raise InputError(
                f"the loss or its gradient is not finite at step {len(self.losses) + 1} of {self._method}: "
                "lower recovery.learning_rate, or use bfloat16 or float32 in place of float16"
            )
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.losses.append(float(loss))

    def _summed_loss(self, examples: Sequence[Example]) -> Tensor:
        base = self._base_log_probabilities(examples) if self._settings.loss == "kl" else None
        # Computing a layer again changes no result, so it is done for as many layers as the memory calls for.
        token_bytes = TRAINING_STATES * self._decoder.shape.width * self._decoder.dtype.itemsize
        room = 0 if self._settings.gradient_checkpointing else self._budget / token_bytes
        logits = target_logits(self._decoder, examples, self._method, room)
        if base is not None:
            return (base.exp() * (base - logits.float().log_softmax(-1))).sum()
        targets = torch.tensor([token for example in examples for token in example.target])
        return cross_entropy(logits.float(), targets.to(logits.device), reduction="sum")

    def _base_log_probabilities(self, examples: Sequence[Example]) -> Tensor:
        examples = [Example(each.base_prompt or each.prompt, each.target) for each in examples]
        with self._adapted.disable_adapter(), torch.inference_mode():
            logits = target_logits(self._decoder, examples, Method())
        return logits.float().log_softmax(-1)

    def save(self, path: Path) -> None:
        adapter = get_peft_model_state_dict(self._adapted, save_embedding_layers=False)
        with atomic(path) as draft, draft.open("wb") as file:
            torch.save({"adapter": adapter, "optimiser": self._optimiser.state_dict(), "losses": self.losses}, file)

    def restore(self, path: Path) -> None:
        saved = torch.load(path, map_location="cpu")
        set_peft_model_state_dict(self._adapted, saved["adapter"])
        self._optimiser.load_state_dict(saved["optimiser"])
        self.losses = saved["losses"]
