"""Taking a step so that a faulty one is named, and harms no other method."""

import torch

from visual_depth.engine.seen import Seen
from visual_depth.errors import InputError
from visual_depth.methods.method import Method, Step
from visual_depth.methods.tokens import Tokens


def guarded(step: Step, tokens: Tokens, seen: Seen, method: Method) -> Tokens:
    """What `step` makes of `tokens`, which is `tokens` itself if it changes nothing."""
    given = tokens if step.trusted else tokens.map(torch.Tensor.clone)
    culprit = f"{method}: its {type(step).__name__} after layer {step.after}"
    try:
        result = step(given, seen)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(f"{culprit} failed with {type(error).__name__}: {error}") from error
    if not step.trusted and (fault := _fault(tokens, given, result)):
        raise InputError(f"{culprit} {fault}")
    return tokens if result is given else result


def _fault(before: Tokens, given: Tokens, result: object) -> str | None:
    for name, field in vars(before).items():
        copy = vars(given)[name]
        if copy.shape != field.shape or not torch.allclose(copy, field, rtol=0, atol=0, equal_nan=True):
            return f"edited `{name}` in place; use tokens.replace({name}=...)"
    if not isinstance(result, Tokens):
        return f"returned {type(result).__name__}, not Tokens"
    for name, field in vars(before).items():
        new = vars(result)[name]
        wanted = field.dtype, field.device, [len(result.states), *field.shape[1:]]
        if not isinstance(new, torch.Tensor) or (new.dtype, new.device, list(new.shape)) != wanted:
            return "returned `{}` that is not {} on {} of shape {}".format(name, *wanted)
    if not (result.order.diff() > 0).all() or not torch.isin(result.order, before.order).all():
        return "returned tokens that are out of order, repeated or new"
    if not len(result) or result.order[-1] != before.order[-1] or result.frozen[-1]:
        return "dropped or froze the prompt's last token, from which the reply is written"
    if not result.states.isfinite().all() and before.states.isfinite().all():
        return "returned states that are not finite"
    return None
