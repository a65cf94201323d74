"""A lower resolution as a processor's options, which need nothing of ours to run."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from visual_depth.backends.engine.chat import Chat, load_processor
from visual_depth.families.checkpoint import locate, read_config
from visual_depth.families.family import Pictures
from visual_depth.families.registry import family_of
from visual_depth.requests import Turn


@dataclass(frozen=True)
class AnyEngine:
    options: dict[str, Any]
    """For every call of the processor."""
    attributes: dict[str, Any]
    """Of the processor itself."""
    function: str | None
    """Where a family's limit depends on the image, the source of the function that applies it."""
    call: str | None
    special_tokens: bool
    """Whether the tokenizer adds the start token, which some chat templates hold already."""
    ends_in_space: bool
    """Of a chat, before the reply."""
    is_peft: bool


def write_processor(folder: Path, record: Mapping[str, Any]) -> AnyEngine | None:
    """None, and nothing is written, if no fixed lines give the study's pixels."""
    checkpoint = locate(record["source"], record.get("revision"), record.get("base_revision"))
    family = family_of(read_config(str(checkpoint.weights), None), record["source"])
    processor, options = load_processor(checkpoint.processor, record["processor"])
    scale, function, call = record["method"]["scale"], None, None
    if not Chat(processor, options, family, 0).shrinks_by_fixed_lines(scale):
        return None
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
    chat, start = Chat(processor, options, family, 0).text(Turn((), "")), processor.tokenizer.bos_token
    return AnyEngine(
        dict(pictures.options),
        dict(pictures.attributes),
        function,
        call,
        special_tokens=not (start and chat.startswith(start)),
        ends_in_space=chat[-1].isspace(),
        is_peft=checkpoint.adapter is not None,
    )
