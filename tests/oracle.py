"""The reference for tests and the baseline for benchmarks: stock `generate`, with hooks on its layers.

It shares no code with the engine. Dropped tokens are masked here, where the engine removes them.
"""

from contextlib import ExitStack, contextmanager
from copy import copy
from functools import wraps
from unittest.mock import patch

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from visual_depth import Cut, Substitute


class Oracle:
    def __init__(self, model, processor):
        self.model, self.processor = model.eval(), processor
        self.decoder = getattr(model.model, "text_model", None) or model.model.language_model

    @classmethod
    def load(cls, source, device="cpu", dtype=torch.float32, **options):
        model = AutoModelForImageTextToText.from_pretrained(source, dtype=dtype).to(device)
        return cls(model, AutoProcessor.from_pretrained(source, **options))

    def inputs(self, images, text, reply=""):
        content = [{"type": "image"}] * len(images) + [{"type": "text", "text": text}]
        chat = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = self.processor(text=[chat + reply], images=[images] if images else None, return_tensors="pt")
        return inputs.to(self.model.device, self.model.dtype)

    def is_image(self, inputs):
        return inputs["input_ids"][0] == self.model.config.image_token_id

    def generate(self, inputs, variant=None, max_new_tokens=8, donor=None, **options):
        """The new token ids, without the end token."""
        with self.applied(inputs, variant, donor):
            sequence = self.model.generate(
                **inputs, max_new_tokens=max_new_tokens, repetition_penalty=1.0, **{"do_sample": False, **options}
            )
        return self.up_to_the_end(sequence[0, inputs["input_ids"].shape[1] :].tolist())

    def up_to_the_end(self, tokens):
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        return tokens[: next((at for at, token in enumerate(tokens) if token in ends), None)]

    @torch.no_grad()
    def logits(self, inputs, variant=None):
        """At every position, from one pass with no cache."""
        with self.applied(inputs, variant):
            return self.model(**inputs, use_cache=False).logits[0]

    @torch.no_grad()
    def states(self, inputs):
        states = []
        with ExitStack() as hooks:
            for module in [*self.decoder.layers, self.decoder.norm]:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args: states.append(args[0][0])))
            self.model(**inputs, use_cache=False)
        return torch.stack(states)

    def extended(self, inputs, tokens):
        """`inputs` followed by more text tokens."""
        more = {
            "input_ids": tokens,
            "attention_mask": [1] * len(tokens),
            "mm_token_type_ids": [0] * len(tokens),
            "token_type_ids": [0] * len(tokens),
        }
        return {
            name: torch.cat([value, value.new_tensor([more[name]])], 1) if name in more else value
            for name, value in inputs.items()
        }

    @staticmethod
    def batch(rows):
        """Inputs of one length as a batch."""
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    @contextmanager
    def keeping_vision(self):
        """The vision tower runs once, and its output is reused. For calls on one set of images."""
        see, kept = self.model.model.get_image_features, []

        @wraps(see)
        def see_once(*args, **kwargs):
            if not kept:
                kept.append(see(*args, **kwargs))
            return copy(kept[0])

        with patch.object(self.model.model, "get_image_features", see_once):
            yield

    def applied(self, inputs, variant, donor=None):
        if isinstance(variant, Cut):
            return self.hiding(self.is_image(inputs), variant.layer)
        if isinstance(variant, Substitute):
            return self._substituting(inputs, variant, donor)
        return ExitStack()

    @contextmanager
    def hiding(self, hidden_tokens, depth):
        """No layer after `depth` attends to `hidden_tokens`."""
        with ExitStack() as hooks:
            for layer in self.decoder.layers[depth:]:
                window = getattr(
                    layer.self_attn, "sliding_window", getattr(self.decoder.config, "sliding_window", None)
                )
                hook = _masker(hidden_tokens, window)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    @contextmanager
    def _substituting(self, inputs, variant, donor):
        rows = self.is_image(inputs) == (variant.modality == "image")
        if variant.control in ("keep_sink", "keep_last"):
            rows[{"keep_sink": 0, "keep_last": -1}[variant.control]] = False
        source = [self.states(donor)[variant.source][None]] if variant.control == "wrong_donor" else []

        def remember(_, args):
            if not source:
                source.append(args[0].clone())

        def replace(_, args):
            if args[0].shape[1] == len(rows):
                return (torch.where(rows[:, None], source[0], args[0]), *args[1:])
            return None

        readers = [*self.decoder.layers, self.decoder.norm]
        with (
            readers[variant.source].register_forward_pre_hook(remember),
            readers[variant.target].register_forward_pre_hook(replace),
        ):
            yield


def _masker(hidden_tokens, window):
    """Narrows the mask that the stock model made, and so keeps its windows and its images that attend both ways."""
    seen = 0

    def mask(_, args, kwargs):
        nonlocal seen
        queries, stock = args[0].shape[1], kwargs["attention_mask"]
        seen = queries if queries > 1 else seen + 1
        keys = torch.arange(seen, device=args[0].device)
        if queries == 1 and window:  # The cache of a sliding layer holds no more.
            keys = keys[-window:]
        own = keys[-queries:, None]
        hidden = torch.nn.functional.pad(hidden_tokens, (0, seen - len(hidden_tokens)))[keys]
        allowed = (keys <= own)[None, None] if stock is None else stock
        return args, {**kwargs, "attention_mask": allowed & (~hidden | (keys == own))}

    return mask
