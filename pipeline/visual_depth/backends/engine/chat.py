"""Turning a turn into the stock model's inputs. This needs the processor, and no weights.

Every option of the processor takes effect or is refused, whereas transformers ignores some in silence.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from jinja2 import TemplateError
from PIL.Image import Image
from PIL.Image import new as new_image
from torch import Tensor
from transformers import AutoConfig, AutoProcessor, BatchFeature

from visual_depth.backends.engine.guard import guarded_pictures
from visual_depth.data.chat_body import check_suits_a_local_model
from visual_depth.data.images import open_image, pattern, upright_rgb
from visual_depth.errors import InputError, nearest
from visual_depth.families.checkpoint import locate
from visual_depth.families.family import Family, Pictures
from visual_depth.families.registry import family_of
from visual_depth.methods.method import ImageStep
from visual_depth.requests import Turn

Inputs = dict[str, Tensor]
PROBE_SIZES = ([(1300, 250)], [(90, 70)], [(40, 500), (640, 200)])
PROBE_TEXT = " Which costs 1,234.5 €?\n\nA. café\nB. 红色 "
# Qwen's older names for the two entries of `size`, which count pixels there.
PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
# These choose the image processor's class.
BACKENDS = {"use_fast", "backend"}
# A switch, and the options that mean nothing while it is off.
SWITCHES = {
    "do_resize": ("size", *PIXEL_LIMITS),
    "do_center_crop": ("crop_size",),
    "do_pad": ("pad_size",),
    "do_rescale": ("rescale_factor",),
    "do_normalize": ("image_mean", "image_std"),
    "crop_to_patches": ("min_patches", "max_patches"),
    "do_pan_and_scan": (
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    ),
}


class Chat:
    """Applies a model's chat template and its processor to a turn."""

    def __init__(self, processor: Any, image_options: Mapping[str, Any], family: Family, context: int) -> None:
        self._processor = processor
        self._image_options = image_options
        self._family = family
        self.context = context
        special = [token.content for token in processor.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile(
            "|".join(map(re.escape, [*special, str(getattr(processor, "image_token", "<image>"))]))
        )
        if not processor.chat_template:
            raise InputError("this model has no chat template: give it one, as `processor: {chat_template: ...}`")
        # Thinking would use up a reply's tokens, and hide an option's letter.
        thinks = family.why_no_decoder_steps and "enable_thinking" in str(processor.chat_template)
        self.template_options = {"enable_thinking": False} if thinks else {}

    def __call__(self, turn: Turn, image_steps: Sequence[ImageStep] = (), new_tokens: int = 1) -> Inputs:
        pictures = Pictures([_opened(image) for image in turn.images], self._image_options)
        for step in image_steps if turn.images else ():
            pictures = guarded_pictures(step, pictures, self._family, self._processor)
        processor = copy(self._processor)
        vars(processor).update(pictures.attributes)
        inputs = process(processor, self.text(turn), pictures.images, pictures.options)
        if (tokens := inputs["input_ids"].shape[1]) + new_tokens - 1 > self.context:
            raise InputError(
                f"{turn.name or 'the prompt'} has {tokens:,} tokens with its images, and up to {new_tokens:,} follow; "
                f"the model takes {self.context:,}"
            )
        return inputs

    def text(self, turn: Turn) -> str:
        """Returns the turn in the model's chat template, with one placeholder for each image."""
        if turn.request:
            check_suits_a_local_model(turn.request, turn.name or "the request")
        shown = (
            (role, [part for part in parts if turn.images or part is not None] or [""]) for role, parts in turn.chat
        )
        messages = [{"role": role, "content": list(map(self._as_part, parts))} for role, parts in shown]
        try:
            text = self._processor.apply_chat_template(messages, add_generation_prompt=True, **self.template_options)
        except TemplateError as error:
            raise InputError(f"this model's chat template refuses {turn.name or 'the prompt'}: {error}") from None
        if turn.system and self._as_part(turn.system)["text"].strip() not in text:
            raise InputError("this model's chat template drops a system prompt: put its words in `template` instead")
        if turn.reply_start:
            text += turn.reply_start if text[-1].isspace() else f" {turn.reply_start}"
        return text

    def shrinks_by_fixed_lines(self, scale: float) -> bool:
        """Returns whether a lower resolution is a function that an export can print, or fixed options."""
        family, processor = self._family, self._processor
        probes = [Pictures([new_image("RGB", (side, side))], self._image_options) for side in (64, 4096)]
        if scale == 1 or family.shrinker(probes[0], processor, scale):
            return True
        small, large = (family.shrunk(probe, processor, scale)[1:] for probe in probes)
        return small == large

    def with_donor(self, turn: Turn, own: Inputs, image_steps: Sequence[ImageStep] = ()) -> Inputs:
        """Processes the turn with its donor's images, resized where their tokens would not line up with its `own`."""
        others = tuple(_opened(turn.donor[index % len(turn.donor)]) for index in range(len(turn.images)))
        inputs = self(replace(turn, images=others), image_steps)
        layout = own.keys() & {"input_ids", "image_grid_thw"}
        if all(torch.equal(inputs[name], own[name]) for name in layout):
            return inputs
        resized = (other.resize(_opened(image).size) for other, image in zip(others, turn.images, strict=True))
        return self(replace(turn, images=tuple(resized)), image_steps)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the tokens and pixels of some varied turns, which a library's upgrade may change."""
        digest = hashlib.sha256()
        for sizes in PROBE_SIZES:
            images = [pattern(*size) for size in sizes]
            turn = Turn(tuple(images), PROBE_TEXT, system="Be brief." if len(sizes) > 1 else None)
            with suppress(InputError):  # What a model refuses, a study cannot have asked of it.
                for name, values in sorted(
                    process(self._processor, self.text(turn), images, self._image_options).items()
                ):
                    digest.update(f"{name}{list(values.shape)}".encode() + values.float().numpy().tobytes())
        return digest.hexdigest()[:20]

    def _as_part(self, text: str | None) -> dict[str, str]:
        if text is None:
            return {"type": "image"}
        # A zero-width space keeps a literal "<image>" in the user's text from acting as a control token.
        return {"type": "text", "text": self._special.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)}


def _opened(image: bytes | Image) -> Image:
    if not isinstance(image, bytes | Image):
        raise InputError(f"an image is a PIL image, not {type(image).__name__}")
    return open_image(image) if isinstance(image, bytes) else upright_rgb(image)


def load_processor(folder: Path, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the processor, and the options to repeat in each call, where its defaults would override them."""
    # Qwen's writes the checkpoint's pixel limits into the `size` that it is given, so it gets a copy.
    processor = AutoProcessor.from_pretrained(folder, **deepcopy(dict(options)))
    image_processor = processor.image_processor
    per_call = {name: value for name, value in options.items() if name in image_options(processor)}
    for name in sorted(options.keys() - per_call.keys() - BACKENDS):
        if name not in vars(processor):
            raise _not_an_option(processor, name, also=[key for key in vars(processor) if key[0] != "_"])
        if vars(processor)[name] != options[name]:
            raise InputError(f"processor: {type(processor).__name__} does not let '{name}' be set")
    # The tokenizer was given them too, and would lend them to every call, where they could undo a lower resolution.
    for name in per_call:
        processor.tokenizer.init_kwargs.pop(name, None)
    _check_switches(processor, per_call)
    if _counts_pixels(processor) and per_call.keys() & {"size", *PIXEL_LIMITS}:
        for name, edge in PIXEL_LIMITS.items():
            if name in per_call and _edges(per_call).get(edge, per_call[name]) != per_call[name]:
                raise InputError(f"processor: '{name}' and size's '{edge}' set the same limit differently: keep one")
        per_call = _with_pixel_limits(processor, per_call)
        image_processor.size = type(image_processor.size)(**per_call["size"])
    return processor, per_call


def process(processor: Any, text: str, images: Sequence[Image], options: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the stock model's inputs for some images and a `text` that has been through the chat template."""
    for name in sorted(options.keys() - image_options(processor)):
        raise _not_an_option(processor, name)
    stated = _with_pixel_limits(processor, options) if _counts_pixels(processor) else options
    start = processor.tokenizer.bos_token
    try:
        inputs = processor(
            text=[text],
            images=[list(images)] if images else None,
            add_special_tokens=not (start and text.startswith(start)),
            return_tensors="pt",
            **stated,
        )
    except (ValueError, TypeError, StrictDataclassError) as error:
        sizes = ", ".join(f"{image.width}x{image.height}" for image in images)
        raise InputError(f"the processor cannot take images of {sizes} with options {dict(options)}: {error}") from None
    if "input_ids" not in inputs:
        raise InputError(f"{type(processor).__name__} gives no `input_ids`, so this model takes no prompt of tokens")
    return dict(inputs)


def image_options(processor: Any) -> set[str]:
    """Returns the options that the image processor acts on. It accepts more, and drops them unread."""
    image_processor = processor.image_processor
    steps = ("process_image", "_preprocess_image_like_inputs", "_preprocess")
    read = {
        name for step in steps for name in inspect.signature(getattr(image_processor, step, lambda: None)).parameters
    }
    return ({*read, *PIXEL_LIMITS} - {"return_tensors"}) & image_processor.valid_kwargs.__annotations__.keys()


def _not_an_option(processor: Any, name: str, also: Sequence[str] = ()) -> InputError:
    kind = type(processor.image_processor)
    if name in kind.valid_kwargs.__annotations__:
        return InputError(f"processor: '{name}' has no effect on this model, whose {kind.__name__} ignores it")
    closest = nearest(name, [*image_options(processor), *also])
    return InputError(f"processor: unknown key '{name}'; the nearest valid key is '{closest}'")


def _check_switches(processor: Any, options: Mapping[str, Any]) -> None:
    stated = {**getattr(processor, "images_kwargs", {}), **options}
    for switch, names in SWITCHES.items():
        if not stated.get(switch, getattr(processor.image_processor, switch, True)):
            for name in options.keys() & names:
                raise InputError(f"processor: '{name}' has no effect unless '{switch}' is true")


def _counts_pixels(processor: Any) -> bool:
    return "max_pixels" in image_options(processor)


def _edges(options: Mapping[str, Any]) -> dict[str, int]:
    size = options.get("size") or {}
    if not isinstance(size, Mapping) or size.keys() - {*PIXEL_LIMITS, *PIXEL_LIMITS.values()}:
        raise InputError(f"processor: this model's 'size' takes shortest_edge and longest_edge, in pixels, not {size}")
    return {PIXEL_LIMITS.get(name) or name: value for name, value in size.items()}


def _with_pixel_limits(processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options with both pixel limits in `size`.

    A limit that is not stated is the checkpoint's, unless that would defeat the other.
    """
    stated = _edges(options) | {edge: options[name] for name, edge in PIXEL_LIMITS.items() if name in options}
    if not all(isinstance(value, int) and value > 0 for value in stated.values()):
        raise InputError(f"processor: pixel limits are whole numbers above 0, not {stated}")
    own = processor.image_processor.size
    most = stated.get("longest_edge") or max(own.longest_edge, stated.get("shortest_edge", 0))
    size = {"shortest_edge": min(stated.get("shortest_edge", own.shortest_edge), most), "longest_edge": most}
    return {name: value for name, value in options.items() if name not in PIXEL_LIMITS} | {"size": size}


def load_chat(source: str, revision: str | None, options: Mapping[str, Any]) -> Chat:
    """Loads a checkpoint's chat template and processor, without its weights."""
    checkpoint = locate(source, revision)
    config = AutoConfig.from_pretrained(checkpoint.weights)
    return Chat(*load_processor(checkpoint.processor, options), family_of(config.to_dict(), source), context_of(config))


def context_of(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def batched(prompts: Sequence[Mapping[str, Any]], tokenizer: Any, side: str | None) -> BatchFeature:
    """Joins the inputs of several prompts. Text is padded as the tokenizer would pad it, and tiles with zeros."""
    batch = {}
    for name in dict.fromkeys(name for each in prompts for name in each):
        parts = [each[name] for each in prompts if name in each]
        if parts[0].dim() > 1:
            is_text = name.endswith("_ids") or name == "attention_mask"
            parts = [
                torch.nn.utils.rnn.pad_sequence(
                    [row for part in parts for row in part],
                    batch_first=True,
                    padding_value=tokenizer.pad_token_id if name == "input_ids" else 0,
                    padding_side=(side or tokenizer.padding_side) if is_text else "right",
                )
            ]
        batch[name] = torch.cat(parts)
    return BatchFeature(batch)
