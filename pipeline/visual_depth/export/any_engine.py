"""How a stock model runs a setting: by a processor's options for a lower resolution, or else through `apply`."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoConfig

from visual_depth.backends.engine.chat import Chat, load_processor
from visual_depth.backends.stock.pruning import hides_tokens
from visual_depth.errors import InputError
from visual_depth.export.applying import why_not_applicable
from visual_depth.families.checkpoint import locate
from visual_depth.families.family import Pictures
from visual_depth.families.flops import DecoderShape
from visual_depth.families.registry import family_of
from visual_depth.methods.baselines import Downscale, Dpi, Resolution, shrinking_of
from visual_depth.methods.cuts import Cut
from visual_depth.methods.registry import from_entry
from visual_depth.methods.suits import ANY_DEPTH, steps_of
from visual_depth.requests import Turn
from visual_depth.scoring.conventions import FOLLOWS


@dataclass(frozen=True)
class AnyEngine:
    options: dict[str, Any]
    """The keyword arguments of every call of the processor."""
    attributes: dict[str, Any]
    """The attributes to set on the processor itself."""
    function: str | None
    """Where a family's limit depends on the image, the source of the function that applies it."""
    call: str | None
    special_tokens: bool
    """Whether the tokenizer adds the start token, which some chat templates hold already."""
    ends_in_space: bool
    """Whether a chat's prompt ends in a space, before the reply."""
    is_peft: bool
    applied: str | None
    """The setting as Python, if it is put on with `apply`."""
    hides_tokens: bool
    """Whether the tokens that it drops are then only hidden from the decoder."""
    scale: float
    """The scale of a `Resolution`, or else 1."""
    template_options: dict[str, bool]
    repeats_prompt: bool
    """Whether what `generate` returns begins with it."""

    @property
    def imports(self) -> str:
        return ", ".join([*sorted(set(re.findall(r"(\w+)\(", self.applied or ""))), "apply"])


def write_processor(folder: Path, record: Mapping[str, Any], layers: int) -> AnyEngine | None:
    """Saves the setting's processor. If the setting needs our runtime, it writes nothing and returns None."""
    try:
        setting = Cut(record["cut"]) if "cut" in record else from_entry(record["method"])
    except InputError:  # It is the user's own, and an export runs none of their code.
        return None
    if why_not_applicable(setting, layers or ANY_DEPTH):
        return None
    try:
        checkpoint = locate(record["source"], record.get("revision"), record.get("base_revision"))
    except InputError:  # The results may have travelled without their model. Only a resolution's lines are guaranteed.
        if type(setting) in (Resolution, Downscale, Dpi):
            raise
        return None
    config = AutoConfig.from_pretrained(checkpoint.weights)
    family = family_of(config.to_dict(), record["source"])
    processor, options = load_processor(checkpoint.processor, record["processor"])
    scale, function, call, applied = 1.0, None, None, None
    if type(setting) is Resolution and Chat(processor, options, family, 0).shrinks_by_fixed_lines(setting.scale):
        scale = setting.scale
    elif type(setting) in (Downscale, Dpi):
        ((shrink, limit),) = shrinking_of(setting)
        function, call = inspect.getsource(shrink), f"{shrink.__name__}(images, {limit})"
    elif setting.image_steps() and record["asking"].get(FOLLOWS):  # `apply` never sees a reply's coordinates.
        return None
    else:
        applied = repr(setting)
    pictures = Pictures([Image.new("RGB", (64, 64))], options)
    if scale != 1 and (shrinker := family.shrinker(pictures, processor, scale)):
        function = inspect.getsource(shrinker.func)
        call = f"{shrinker.func.__name__}(images, **{shrinker.keywords!r})"
    elif scale != 1:
        pictures = family.shrunk(pictures, processor, scale)

    vars(processor).update(pictures.attributes)
    processor.image_processor = type(processor.image_processor).from_dict(
        processor.image_processor.to_dict() | dict(pictures.options)
    )
    processor.save_pretrained(folder)
    own = Chat(processor, options, family, 0)
    chat, start = own.text(Turn((), "")), processor.tokenizer.bos_token
    return AnyEngine(
        dict(pictures.options),
        dict(pictures.attributes),
        function,
        call,
        special_tokens=not (start and chat.startswith(start)),
        ends_in_space=chat[-1].isspace(),
        is_peft=checkpoint.adapter is not None,
        applied=applied,
        hides_tokens=bool(layers and steps_of(setting, layers))
        and hides_tokens(family, DecoderShape.of(config.get_text_config())),
        scale=scale,
        template_options=own.template_options,
        repeats_prompt=not config.is_encoder_decoder,
    )
