"""Listing and checking a setting's steps, and telling whether a model can take them."""

from dataclasses import fields
from functools import cached_property
from numbers import Integral

from visual_depth.errors import InputError
from visual_depth.families.checkpoint import read_config
from visual_depth.families.family import Family
from visual_depth.families.registry import depth_of, family_of
from visual_depth.methods.method import DropUnseen, Method, Step, TowerStep, View, check_count

# Deeper than any model. With it, the steps of a method can be listed for one whose depth is unknown, and so refused.
ANY_DEPTH = 256


def single_passes(method: Method) -> list[Method]:
    """Returns the settings that may answer for a method: a cascade's own, without base, or else the method itself."""
    return list(filter(None, method.passes[:2])) if method.passes else [method]


def changes_weights(method: Method) -> bool:
    """Returns whether any pass of a setting runs on other weights or in another precision than base."""
    return any(each.model_variant() for each in single_passes(method))


def steps_of(method: Method, layers: int) -> tuple[Step, ...]:
    """Checks a setting's steps, and returns them in the order in which they act."""
    if not isinstance(method, Method):
        raise InputError(f"{method!r} is not a method such as Cut(12)")
    if method.passes:
        for each in single_passes(method):
            steps_of(each, layers)
        return ()
    try:
        steps, image_steps, in_tower = tuple(method.steps(layers)), method.image_steps(), tuple(method.tower_steps())
    except Exception as error:
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{method} could not list its steps: {cause}") from error
    for edit in in_tower:
        if not isinstance(edit, TowerStep):
            raise InputError(f"{method}: {edit!r} is not a TowerStep")
        check_count(method, "after", edit.after, 0)
    if any(edit.drops for edit in in_tower):
        steps = DropUnseen(0), *(step for step in steps if step != DropUnseen(0))
    for step in steps:
        if not isinstance(step, Step):
            raise InputError(f"{method}: {step!r} is not a step such as KeepTop")
        if not isinstance(step.after, Integral):
            raise InputError(f"{method}: a step comes after a whole number of layers, not {step.after!r}")
        if not 0 <= step.after <= layers:
            raise InputError(f"{method} is outside this model's depth of 0..{layers} layers")
    for part in (method, *steps, *image_steps, *in_tower):
        _check_comparable(method, part)
    return tuple(sorted(steps, key=lambda step: step.after))


def _check_comparable(method: Method, part: object) -> None:
    """Refuses a parameter that is no field. What compares equal is computed once, so it would mix settings up."""
    try:
        hash(part)
    except TypeError as error:
        raise InputError(f"{method}: methods and steps are frozen dataclasses without lists ({error})") from None
    if isinstance(part, Method | Step | TowerStep):
        own = [name for name in vars(part) if not isinstance(getattr(type(part), name, None), cached_property)]
        if strays := set(own) - {field.name for field in fields(part)}:
            raise InputError(
                f"{method}: `{min(strays)}` is not a field of {type(part).__name__}; "
                "declare it in a class with @dataclass(frozen=True)"
            )


def view_of(method: Method, layers: int) -> View:
    records_attention = any(step.reads_tower for step in steps_of(method, layers))
    tower_steps = tuple(sorted(method.tower_steps(), key=lambda step: step.after))
    return View(
        tuple(method.image_steps()), records_attention, tower_steps, int8=method.model_variant().tower == "int8"
    )


def why_unsuited(method: Method, family: Family, layers: int) -> str | None:
    """Returns the reason why a family cannot run a setting, or None. `layers` is 0 if the depth is not known."""
    layers = layers or ANY_DEPTH
    steps = steps_of(method, layers)
    if method.passes:
        return next(filter(None, (why_unsuited(each, family, layers) for each in single_passes(method))), None)
    variant = method.model_variant()
    if variant and family.is_served:
        return "a server's weights are out of reach; serve the other model or precision, and use Served"
    if variant and family.why_no_token_steps:
        return family.why_no_token_steps
    if other := variant.model:
        config = read_config(other.source, other.pinned.get("revision"))
        if (family := family_of(config, other.source)).why_no_token_steps:
            return f"the family of '{other.source}' is unknown, so its cost cannot be compared with base's"
        steps = steps_of(method, layers := depth_of(config))
    view = view_of(method, layers)
    reasons = (
        method.call_steps() and not family.is_served and "it changes a request, so it needs a model with an `endpoint`",
        steps and family.why_no_token_steps,
        acts_in_decoder(method, layers) and family.why_no_decoder_steps,
        method.unsuited(family),
        (view.tower_steps or view.int8) and family.why_no_tower_steps,
        view.records_attention and family.why_no_tower_attention,
    )
    return next((reason for reason in reasons if isinstance(reason, str)), None)


def acts_in_decoder(method: Method, layers: int) -> bool:
    return any(step.after or step.lasts for step in steps_of(method, layers))


def check_suits(method: Method, family: Family, layers: int) -> None:
    if reason := why_unsuited(method, family, layers):
        raise InputError(f"{method.label} does not suit this model: {reason}")
