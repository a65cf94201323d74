"""Whether every prompt fits a model's context, told from its processor alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from io import BytesIO

from PIL import Image
from transformers import AutoConfig

from visual_depth.backends.engine.chat import Chat
from visual_depth.backends.engine.processing import load_processor
from visual_depth.config.entries import Model
from visual_depth.data.prompts import forms_of
from visual_depth.data.sample import Sample
from visual_depth.experiments.cases import turn_of
from visual_depth.families.checkpoint import locate
from visual_depth.families.registry import family_of
from visual_depth.requests import Turn
from visual_depth.spec.jobs import Generating

# Processors spend the most tokens on one of these: the largest image, the widest, the tallest or the squarest.
EXTREMES: tuple[Callable[[int, int], float], ...] = (
    lambda width, height: width * height,
    lambda width, height: width / height,
    lambda width, height: height / width,
    lambda width, height: min(width / height, height / width),
)


def chat_of(model: Model) -> Chat:
    checkpoint = locate(model.source, model.revision)
    config = AutoConfig.from_pretrained(checkpoint.weights)
    family, context = family_of(config.to_dict(), model.source), config.get_text_config().max_position_embeddings
    return Chat(*load_processor(checkpoint.processor, model.processor), family, context)


def check_lengths(chat: Chat, samples: Callable[[], Iterable[Sample]], settings: Generating) -> None:
    """Processing every image would take long, so only the prompts that could come near the limit are processed."""
    probes = (Turn((image,), "", name=f"an image of '{settings.dataset}'") for image in _extreme_images(samples()))
    image_tokens = max((chat(probe)["input_ids"].shape[1] for probe in probes), default=0)
    for turn in _turns(samples(), settings):
        # No token is shorter than a byte.
        text_tokens = len(chat.text(replace(turn, images=())).encode())
        if 2 * image_tokens * len(turn.images) + text_tokens + settings.max_new_tokens > chat.context:
            chat(turn, new_tokens=settings.max_new_tokens)


def _turns(samples: Iterable[Sample], settings: Generating) -> Iterator[Turn]:
    return (turn_of(sample, form, settings) for sample in samples for form in forms_of(sample, settings.task))


def _extreme_images(samples: Iterable[Sample]) -> set[bytes]:
    best: dict[object, tuple[float, bytes]] = {}
    for image in (image for sample in samples for image in sample.images):
        size = Image.open(BytesIO(image)).size
        for measure in EXTREMES:
            if measure not in best or measure(*size) > best[measure][0]:
                best[measure] = measure(*size), image
    return {image for _, image in best.values()}
