"""A user's method runs like ours, and a faulty one is named."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from tiny_models import LAYERS, picture
from visual_depth import Cut, FastV, InputError, KeepTop, Method, Step, Substitute

ASKED = [picture(1)], "What is this?"


@dataclass(frozen=True)
class Edit(Step):
    change: Callable

    def __call__(self, tokens, seen):
        return self.change(tokens, seen)


@dataclass(frozen=True)
class Mine(Method):
    change: Callable
    after: int = 2

    def steps(self, layers):
        return [Edit(self.after, self.change)]


@dataclass(frozen=True)
class Retouched(Method):
    change: Callable

    def image_steps(self):
        return [self]

    def __call__(self, pictures, family, processor):
        return self.change(pictures)


def scored(score):
    return lambda tokens, seen: KeepTop(2, 0.5, score)(tokens, seen)


def test_a_method_of_two_stages_drops_twice(llava):
    @dataclass(frozen=True)
    class Latest(Method):
        def steps(self, layers):
            return [KeepTop(after, 0.6, lambda tokens, seen: tokens.order.float()) for after in (3, 1)]

    (reply,) = llava.sweep(*ASKED, [Latest()], 1)
    assert reply.trace.images == [9, 5, 5, 3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t, _: None, "returned NoneType, not Tokens"),
        (lambda t, _: t.replace(states=t.states.mul_(2)), "edited `states` in place"),
        (lambda t, _: t.replace(frozen=t.frozen.logical_or_(t.is_image)), "edited `frozen` in place"),
        (lambda t, _: t.replace(cell=t.cell.nan_to_num_()), "edited `cell` in place"),
        (lambda t, _: t.replace(states=t.states[1:]), "`states` that is not"),
        (lambda t, _: t.replace(states=t.states.double()), "`states` that is not torch.float32"),
        (lambda t, _: t.replace(states=None), "`states` that is not"),
        (lambda t, _: t.replace(order=None), "`order` that is not"),
        (lambda t, _: t.replace(states=t.states / 0), "`states` that are not finite"),
        (lambda t, _: t.replace(image=t.image * 0), "changed which image"),
        (lambda t, _: t.map(lambda rows: rows.flip(0)), "out of order"),
        (lambda t, _: t.keep(t.is_image), "last token"),
        (lambda t, _: t.keep(t.order < 0), "last token"),
        (lambda t, _: t.replace(frozen=~t.frozen), "last token"),
        (lambda t, _: t.keep(t.is_image.nonzero()[:, 0]), "keep takes a boolean"),
        (lambda t, _: 1 / 0, "ZeroDivisionError"),
        (lambda _, seen: seen.state(1), "among the step's `reads`"),
        (lambda _, seen: seen.tower_attention(), "sets `reads_tower"),
        (scored(lambda t, _: t.order[t.is_image]), "one number for each"),
        (scored(lambda t, _: t.order.numpy()), "a score is a tensor"),
        (scored(lambda t, _: t.order * torch.nan), "NaN"),
    ],
)
def test_a_faulty_step_is_named_with_its_fault(llava, change, cause):
    with pytest.raises(InputError, match=rf"^Mine\(.*its Edit after layer 2 .*{cause}"):
        llava.sweep(*ASKED, [Substitute("image", 1, 3), Mine(change)], 1)


@pytest.mark.parametrize(
    ("after", "asked", "cause"), [(0, "attention", "no layer has run"), (LAYERS, "next_attention", "no layer follows")]
)
def test_attention_beyond_the_layers_is_refused(llava, after, asked, cause):
    with pytest.raises(InputError, match=cause):
        llava.sweep(*ASKED, [Mine(lambda _, seen: getattr(seen, asked)(), after)], 1)


def test_editing_what_was_seen_changes_no_other_reply(llava):
    def scribble(tokens, seen):
        seen.keys().zero_()
        seen.attention().zero_()
        return tokens

    def blot(pictures):
        pictures.images[0].paste("red", (0, 0, 40, 30))
        return pictures

    others = [FastV(0.5), Cut(LAYERS)]
    alone = llava.sweep(*ASKED, others, 4)
    blotted, _, *beside = llava.sweep(*ASKED, [Retouched(blot), Mine(scribble), *others], 4)
    assert [each.token_ids for each in beside] == [each.token_ids for each in alone]
    torch.testing.assert_close(*([each.first_logits for each in replies] for replies in (beside, alone)))
    assert not torch.allclose(blotted.first_logits, alone[1].first_logits, atol=1e-2)
    assert ASKED[0][0] == picture(1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pictures: pictures.images, "returned list"),
        (lambda pictures: pictures._replace(images=[]), "one PIL image for each"),
        (lambda pictures: pictures._replace(images=pictures.images[0]), "one PIL image for each"),
        (lambda pictures: pictures.with_options(do_resise=False), "nearest valid key is 'do_resize'"),
        (lambda pictures: pictures.images[3], "IndexError"),
    ],
)
def test_a_faulty_image_step_is_named(llava, change, cause):
    with pytest.raises(InputError, match=rf"^Retouched\(.*{cause}"):
        llava.sweep(*ASKED, [Retouched(change)], 1)


class Undecorated(Method):
    def __init__(self, share):
        self.share = share


@dataclass(frozen=True)
class Listing(Method):
    listed: Callable

    def steps(self, layers):
        return self.listed()


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (Undecorated(0.5), "`share` is not a field of Undecorated"),
        (Mine([1]), "without lists"),
        (Mine(print, after=LAYERS / 2), "whole number of layers, not 2.0"),
        (Listing(lambda: None), "could not list its steps: TypeError"),
        (Listing(lambda: [Cut(1)]), "is not a step"),
        (FastV, "is not a method"),
    ],
)
def test_a_method_that_is_built_wrongly_is_refused(llava, method, cause):
    with pytest.raises(InputError, match=cause):
        llava.sweep(*ASKED, [method], 1)
