"""Putting a setting onto a stock transformers model and its processor. The decoder stays as it is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any
from unittest.mock import patch

from PIL.Image import Image
from transformers.image_transforms import to_pil_image

from visual_depth.backends.engine.chat import batched, image_options
from visual_depth.backends.engine.guard import guarded_pictures
from visual_depth.backends.engine.tower import TowerLoop
from visual_depth.backends.engine.tuning import tune_tower
from visual_depth.backends.hooks import Hooks
from visual_depth.backends.stock.pruning import TokenPruner
from visual_depth.data.images import upright_rgb
from visual_depth.errors import InputError
from visual_depth.families.family import Family, Pictures
from visual_depth.families.registry import family_of
from visual_depth.methods.method import ImageStep, Method
from visual_depth.methods.suits import ANY_DEPTH, acts_in_decoder, changes_weights, check_suits, steps_of, view_of

APPLIED = "_visual_depth_setting"


def apply(model: Any, processor: Any, setting: Method) -> Callable[[], None]:
    """Puts a `setting` that acts before the decoder onto a transformers model, and returns a function that undoes it.

    Your own calls of the `processor` and of `generate` then run that setting, in batches, pipelines and streams too.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    family = family_of(model.config.to_dict(), "the model")
    layers = ANY_DEPTH if family.why_no_token_steps else model.config.get_text_config().num_hidden_layers
    if reason := why_not_applicable(setting, layers):
        raise InputError(
            f"{setting.label} {reason}, so it cannot be applied to a stock model: export it, and use load_cut"
        )
    check_suits(setting, family, layers)
    view, steps = view_of(setting, layers), steps_of(setting, layers)
    for other in filter(None, (getattr(each, APPLIED, None) for each in (model, processor))):
        raise InputError(f"{other[0].label} is applied already: undo it, and combine two settings with Then")
    # Both hold on to the changes, which would end if they were collected. A processor saves its own attributes.
    lasting = ExitStack()
    with ExitStack() as changes:
        changes.enter_context(patch.object(model, APPLIED, (setting, lasting), create=True))
        changes.enter_context(_as_subclass(processor, **{APPLIED: (setting, lasting)}))
        if view.image_steps:
            changes.enter_context(_editing_images(processor, family, view.image_steps))
        if steps or view.tower_steps:
            changes.enter_context(tune_tower(model, family, weights_are_fixed=False))
        if steps or (view.tower_steps and family.pads_patches):
            changes.enter_context(TokenPruner(model, processor, family, Hooks()).applied(setting))
        elif view.tower_steps:
            changes.enter_context(
                TowerLoop(family.tower(model), view.tower_steps, processor.image_processor).installed()
            )
        lasting.push(changes.pop_all())
    return lasting.close


def why_not_applicable(setting: Method, layers: int) -> str | None:
    if changes_weights(setting):
        return "runs on other weights"
    if acts_in_decoder(setting, layers):
        return "acts inside the decoder"
    return "may answer twice" if setting.passes else None


@contextmanager
def _as_subclass(target: Any, **members: Any) -> Iterator[None]:
    stock = type(target)
    target.__class__ = type(stock.__name__, (stock,), members | {"__module__": stock.__module__})
    try:
        yield
    finally:
        target.__class__ = stock


def _editing_images(processor: Any, family: Family, steps: Sequence[ImageStep]) -> Any:
    stock = type(processor).__call__

    def call(self: Any, images: Any = None, text: Any = None, **options: Any) -> Any:
        def run(prompts: Sequence[Pictures], texts: Any, **more: Any) -> Any:
            own, (_, edits, attributes) = copy(self), next((each for each in prompts if each.images), prompts[0])
            vars(own).update(attributes)
            return stock(own, images=[each.images for each in prompts], text=texts, **(options | dict(edits) | more))

        if images is None:
            return stock(self, text=text, **options)
        options |= options.pop("images_kwargs", {})
        stated, prompts = {name: options[name] for name in options.keys() & image_options(self)}, []
        options = {name: value for name, value in options.items() if name not in stated}
        for own in _by_prompt(self, images, text):
            pictures = Pictures(own, stated)
            for step in steps if own else ():
                pictures = guarded_pictures(step, pictures, family, self)
            prompts.append(pictures)
        if len({repr(each[1:]) for each in prompts if each.images}) <= 1:
            return run(prompts, text)
        # The setting gives these prompts different options, which one call cannot take.
        alone = [
            run([each], [own], padding=False, return_tensors="pt") for each, own in zip(prompts, text, strict=True)
        ]
        return batched(alone, self.tokenizer, options.get("padding_side"))

    return _as_subclass(processor, __call__=call)


def _by_prompt(processor: Any, images: Any, text: Any) -> list[list[Image]]:
    """Processors take one image, a list for all the prompts, or a list for each."""
    images = processor.image_processor.fetch_images(images if isinstance(images, list | tuple) else [images])
    if not isinstance(images[0], list):
        rest, texts = iter(images), [] if text is None or isinstance(text, str) else text
        counts = [each.count(str(getattr(processor, "image_token", "<image>"))) for each in texts]
        images = [[next(rest) for _ in range(count)] for count in counts] if sum(counts) == len(images) else [images]
    return [[upright_rgb(to_pil_image(image)) for image in own] for own in images]
