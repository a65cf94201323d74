"""Running a step so that a faulty one is named, and harms no other method."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from visual_depth.backends.engine.instruments import flop_counter
from visual_depth.errors import InputError
from visual_depth.families.family import Family, Pictures
from visual_depth.methods.method import ImageStep, Method, Step, TowerStep
from visual_depth.methods.patches import Patches, SeenInTower
from visual_depth.methods.tokens import Seen, Tokens


def guarded(step: Step, tokens: Tokens, seen: Seen, method: Method, counted: bool) -> tuple[Tokens, int]:
    """Returns the tokens after `step`, which are `tokens` itself if it changes nothing, and its FLOPs if `counted`."""
    given = tokens if step.trusted else tokens.map(Tensor.clone)
    culprit = f"{method}: its {type(step).__name__} after layer {step.after}"
    with _blaming(culprit), flop_counter() if counted and not step.trusted else nullcontext() as counter:
        result = step(given, seen)
    if not step.trusted and (fault := _fault(tokens, given, result)):
        raise InputError(f"{culprit} {fault}")
    return tokens if result is given else result, counter.get_total_flops() if counter else 0


def guarded_patches(step: TowerStep, patches: Patches, seen: SeenInTower) -> Patches:
    """Runs a tower step and checks its result. An untrusted step gets a copy, which it may edit in place."""
    if step.trusted:
        return step(patches, seen)
    with _blaming(f"{step}"):
        result = step(Patches(**{name: field.clone() for name, field in vars(patches).items()}), seen)
    if not isinstance(result, Patches):
        raise InputError(f"{step} returned {type(result).__name__}, not Patches")
    states, wanted = result.states, (patches.states.dtype, [len(result), patches.states.shape[1]])
    if (states.dtype, list(states.shape)) != wanted or not states.isfinite().all():
        raise InputError("{} returned `states` that are not finite {} of shape {}".format(step, *wanted))
    if result.owner.min() < 0 or result.owner.max() >= len(result):
        raise InputError(f"{step} lost some patches; use patches.keep or patches.merge")
    return result


def guarded_pictures(step: ImageStep, pictures: Pictures, family: Family, processor: Any) -> Pictures:
    """Runs an image step on a copy, which it may edit in place as much of Pillow does, and checks its result."""
    given = Pictures([image.copy() for image in pictures.images], *deepcopy(pictures[1:]))
    with _blaming(f"its {step}"):
        result = step(given, family, processor)
    if not isinstance(result, Pictures):
        raise InputError(f"its {step} returned {type(result).__name__}; use pictures._replace(images=...)")
    images = result.images if isinstance(result.images, list | tuple) else ()
    if len(images) != len(pictures.images) or not all(isinstance(image, Image) for image in images):
        raise InputError(f"its {step} did not return a list with one PIL image for each that it was given")
    return result


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"{culprit} failed with {type(error).__name__}: {error}") from error


def _fault(before: Tokens, given: Tokens, result: object) -> str | None:
    for name, field in vars(before).items():
        if not _same(vars(given)[name], field):
            return f"edited `{name}` in place; use tokens.replace({name}=...)"
    if not isinstance(result, Tokens):
        return f"returned {type(result).__name__}, not Tokens"
    rows = result.order.numel() if isinstance(result.order, Tensor) else len(before)
    for name, field in vars(before).items():
        new, wanted = vars(result)[name], (field.dtype, field.device, [rows, *field.shape[1:]])
        if not isinstance(new, Tensor) or (new.dtype, new.device, list(new.shape)) != wanted:
            return "returned `{}` that is not {} on {} of shape {}".format(name, *wanted)
    if not (result.order.diff() > 0).all() or not torch.isin(result.order, before.order).all():
        return "returned tokens that are out of order, repeated or new"
    if not rows or result.order[-1] != before.order[-1] or result.frozen[-1]:
        return "dropped or froze the prompt's last token, from which the reply is written"
    if not torch.equal(result.image, before.image[torch.searchsorted(before.order, result.order)]):
        return "changed which image a token belongs to"
    for name in ("states", "late"):
        if not vars(result)[name].isfinite().all() and vars(before)[name].isfinite().all():
            return f"returned `{name}` that are not finite"
    return None


def _same(copy: Tensor, field: Tensor) -> bool:
    if copy.shape != field.shape:
        return False
    return torch.equal(copy, field) or torch.allclose(copy, field, rtol=0, atol=0, equal_nan=True)
