"""What each step chooses, in cases small enough to work on paper."""

import math
from types import SimpleNamespace

import pytest
import torch

from visual_depth import (
    Cut,
    Dart,
    DivPrune,
    FastV,
    Freeze,
    KeepRandom,
    MergeSimilar,
    Pool,
    PyramidDrop,
    ShortV,
    Then,
    Tokens,
    VisionZip,
)
from visual_depth.families.family import grid
from visual_depth.methods.suits import steps_of

LAYERS = 8


def prompt(image_states, text_states=((1.0, 1.0),), cells=None):
    """One image, and then text."""
    states, images = torch.tensor([*image_states, *text_states]).float(), len(image_states)
    order = torch.arange(len(states))
    cell = torch.full((len(states), 2), torch.nan)
    cell[:images] = grid(1, images) if cells is None else cells
    return Tokens(states, order, order[:, None], (order < images).long() - 1, cell, 10 * states[:, None], order < 0)


def at(*degrees):
    return [(math.cos(math.radians(angle)), math.sin(math.radians(angle))) for angle in degrees]


def numbered(count):
    return [(number, 1) for number in range(count)]


def after(method, tokens, **answers):
    """`answers` are what `seen` gives. A list has an entry for each token of the whole prompt."""
    for step in steps_of(method, LAYERS):
        seen = {
            name: (lambda rows=answer, order=tokens.order: torch.tensor(rows).float()[order])
            if isinstance(answer, list)
            else answer
            for name, answer in answers.items()
        }
        tokens = step(tokens, SimpleNamespace(**seen))
    return tokens


def images_of(tokens):
    return tokens.order[tokens.is_image].tolist()


def test_a_cut_keeps_the_text_alone():
    assert after(Cut(3), prompt(numbered(4))).order.tolist() == [4]


def test_random_shares_of_one_seed_are_nested():
    half, quarter = (images_of(after(KeepRandom(share), prompt(numbered(8)), pixels="a")) for share in (0.5, 0.25))
    assert (len(half), len(quarter)) == (4, 2) and set(quarter) < set(half)


def test_fastv_keeps_the_most_attended_in_their_order_and_the_earlier_of_equals():
    assert images_of(after(FastV(0.5), prompt(numbered(4)), attention=[1, 1, 0, 3, 9])) == [0, 3]


def test_pyramid_drop_halves_what_is_left_after_each_quarter():
    assert [step.after for step in steps_of(PyramidDrop(0.5), 32)] == [8, 16, 24]
    assert images_of(after(PyramidDrop(0.5), prompt(numbered(8)), next_attention=[1, 5, 2, 8, 7, 3, 4, 6, 0])) == [3]


@pytest.mark.parametrize(("share", "kept"), [(0.2, [4]), (0.4, [0, 4]), (0.6, [0, 3, 4]), (0.8, [0, 2, 3, 4])])
def test_divprune_starts_with_the_loneliest_and_adds_the_farthest(share, kept):
    assert images_of(after(DivPrune(share), prompt(at(0, 10, 30, 80, 170)))) == kept


def test_divprune_never_picks_one_of_identical_tokens_twice():
    assert images_of(after(DivPrune(0.75), prompt(at(0, 0, 0, 0)))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("share", "kept"),
    [(0.2, [0, 1]), (0.5, [0, 1, 2, 3, 7]), (0.7, [0, 1, 2, 3, 4, 7, 9]), (0.9, [0, 1, 2, 3, 4, 5, 7, 8, 9])],
)
def test_dart_lets_each_pivot_claim_what_is_least_like_it(share, kept):
    # The pivots at 0, 90, 180 and 270 degrees claim 185, 265, 5 and 95. The text's, at 45, prefers 220 to 50.
    tokens = prompt(at(0, 90, 180, 270, 5, 95, 50, 185, 220, 265), at(45))
    keys = [[[norm]] for norm in (-9, 8, 7, 6, 1, 1, 1, 1, 1, 1, 1)]
    assert images_of(after(Dart(share), tokens, keys=keys, final_norm=lambda states: states)) == kept


def test_pool_averages_windows_of_the_grid_and_leaves_separators():
    #  0  1 |  2  3 | 4
    #  5  6 |  7  8 | 9
    pooled = after(Pool(0.5), prompt(numbered(10), cells=grid(2, 4, separated=True)), grid=lambda tile: (2, 4))
    assert images_of(pooled) == [0, 2, 4, 9]
    assert pooled.states[:4, 0].tolist() == [3, 5, 4, 9] and pooled.late[:4, 0, 0].tolist() == [30, 50, 40, 90]


def test_a_pooled_token_stands_at_its_windows_centre():
    pooled = after(Pool(0.3), prompt(numbered(9), cells=grid(3, 3)), grid=lambda tile: (3, 3))
    assert pooled.positions[:, 0].tolist() == [4, 9] and pooled.states[0].tolist() == pytest.approx([4, 1])


def test_visionzip_keeps_the_dominant_and_adds_the_rest_to_their_targets():
    # Of 16, ten stay: 8 to 15 are dominant, and the targets among 0 to 7 are 0 and 4.
    keys = at(0, 80, 10, 20, 90, 70, 30, 60, *[0] * 9)
    zipped = after(VisionZip(10 / 16), prompt(numbered(16)), tower_attention=list(range(17)), tower_keys=keys)
    assert images_of(zipped) == [0, 4, *range(8, 16)]
    assert zipped.states[:3, 0].tolist() == pytest.approx([0 + (2 + 3 + 6) / 3, 4 + (1 + 5 + 7) / 3, 8])


def test_shortv_freezes_runs_of_layers():
    steps = steps_of(ShortV(4, (8, 1, 4, 5, 2)), LAYERS)
    assert steps == (Freeze(0), Freeze(1, False), Freeze(3), Freeze(5, False), Freeze(7))
    assert after(ShortV(1, (8,)), prompt(numbered(2))).frozen.tolist() == [True, True, False]


def test_then_gives_the_second_what_the_first_left():
    both = Then(FastV(0.5), DivPrune(0.4))  # DivPrune is the shallower, and leaves 0 and 4.
    assert images_of(after(both, prompt(at(0, 10, 30, 80, 170)), attention=[1, 9, 9, 9, 2, 0])) == [4]


def test_merge_similar_averages_each_leaver_into_the_nearest_that_stays():
    step = MergeSimilar(0, 0.5, lambda tokens, seen: torch.tensor([0, 1, 1, 0, 0]))
    merged = step(prompt([(0, 4), (2, 0), (0, 2), (6, 0)]), None)
    assert merged.order.tolist() == [1, 2, 4] and merged.states.tolist() == [[4, 0], [0, 3], [1, 1]]


@pytest.mark.parametrize(
    ("into", "cause"),
    [([1, 2, 2], "itself joins another"), ([0, 1], "each of 3"), ([0, -1, 2], "from 0 to 2"), ([0.0, 1, 2], "a row")],
)
def test_merge_refuses_what_it_cannot_mean(into, cause):
    with pytest.raises(ValueError, match=cause):
        prompt(numbered(2)).merge(torch.tensor(into))
