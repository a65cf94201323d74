"""Steps in the vision tower, on every family."""

from dataclasses import dataclass

import pytest
import torch
from PIL import Image

from oracle import Oracle
from tiny_models import LAYERS, chart, picture
from tower_oracle import TowerOracle
from visual_depth import Cut, InputError, Method, PixelPrune, Then, ToMe, TowerStep, load_model
from visual_depth.backends.engine.instruments import count_flops
from visual_depth.methods.in_tower import _predicted
from visual_depth.methods.patches import Patches

TEXT = "What is this?"
# Equal keys would leave ToMe's choice to rounding, so it gets noise.
ON_NOISE = [ToMe(0.5), ToMe(0.2), ToMe(threshold=0.3)]
ON_CHARTS = [PixelPrune(0.05), PixelPrune(0.05, merge=True), PixelPrune(merge=True), PixelPrune()]


def check(vlm, oracle, images, settings):
    """Gives the settings that changed base's logits."""
    inputs = oracle.inputs(images, TEXT)
    base, *replies = vlm.sweep(images, TEXT, [Cut(LAYERS), *settings], 4)
    for setting, reply in zip(settings, replies, strict=True):
        with TowerOracle(oracle, inputs).applied(setting) as unseen, oracle.hiding(unseen, 0), oracle.keeping_vision():
            logits, tokens = oracle.logits(inputs)[-1].cpu(), oracle.generate(inputs, None, 4)
        torch.testing.assert_close(reply.first_logits, logits, atol=3e-4, rtol=0, msg=f"{setting} differs")
        assert (reply.token_ids, reply.trace.images[0]) == (tokens, base.image_tokens - unseen.sum()), setting
    moved = [not torch.allclose(each.first_logits, base.first_logits, atol=1e-3) for each in replies]
    return [setting for setting, has_moved in zip(settings, moved, strict=True) if has_moved]


def test_replies_equal_the_stock_tower_under_hooks(family, tiny_vlm, tiny_folder):
    vlm = tiny_vlm(family)
    oracle = Oracle.load(tiny_folder(family), vlm.model.device)
    assert check(vlm, oracle, [picture(1, 72, 48)], ON_NOISE) == ON_NOISE
    assert check(vlm, oracle, [chart(1)], ON_CHARTS)[:3] == ON_CHARTS[:3]
    check(vlm, oracle, [chart(2, 70, 24), chart(3, 40, 60)], [PixelPrune(0.05)])


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_merging_goes_on_from_what_pruning_left_and_may_start_late(family, tiny_vlm, tiny_folder):
    vlm, settings = tiny_vlm(family), [Then(PixelPrune(0.05), ToMe(0.6)), ToMe(0.6, layer=2)]
    image = picture(5, 72, 48)
    image.paste("white", (0, 20, 72, 48))
    assert check(vlm, Oracle.load(tiny_folder(family), vlm.model.device), [image], settings) == settings


def test_a_setting_is_priced_at_what_each_image_took(family, tiny_vlm, monkeypatch):
    vlm, found = tiny_vlm(family), []
    monkeypatch.setattr(vlm, "end_tokens", [])
    for image in (chart(1), picture(1, 72, 48)):
        (reply,) = vlm.sweep([image], TEXT, [PixelPrune(0.05)], 2)
        counted = count_flops(lambda image=image: vlm.sweep([image], TEXT, [PixelPrune(0.05)], 2))
        assert 1e9 * vlm.costs(reply.trace, 2)["gflops"] == pytest.approx(counted, rel=0.002)
        found.append(reply.trace.vision_flops)
    assert found[0] < 0.9 * found[1]


@dataclass(frozen=True)
class KeepLongest(TowerStep):
    share: float

    def __call__(self, patches, seen):
        lengths = patches.states.float().norm(dim=1)
        return patches.keep(lengths >= lengths.quantile(1 - self.share))


@dataclass(frozen=True)
class Longest(Method):
    share: float = 0.5
    layer: int = 2

    def tower_steps(self):
        return [KeepLongest(self.layer, self.share)]


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "llava"])
def test_settings_share_the_layers_before_they_differ_and_are_priced_as_if_alone(family, tiny_folder):
    vlm, image = load_model(tiny_folder(family), dtype="float32"), picture(1, 72, 48)
    settings = [Method(), Longest(0.5), Longest(0.3), ToMe(0.5, layer=2)]
    alone = [vlm.sweep([image], TEXT, [each], 3)[0] for each in settings]
    rows = []
    with vlm.family.tower(vlm.model).layers[0].mlp.register_forward_hook(lambda _, args, __: rows.append(args[0])):
        vlm.sweep([image], TEXT, [Method()], 1)
        once = len(rows)
        together = vlm.sweep([image], TEXT, settings, 3)
    assert len(rows) == 2 * once and together == alone
    for own, shared in zip(alone, together, strict=True):
        torch.testing.assert_close(shared.first_logits, own.first_logits, atol=2e-4, rtol=0)


def test_the_cache_tells_settings_apart_and_holds_nothing_of_a_users_code(llava, monkeypatch):
    kept = {}
    monkeypatch.setattr(llava.hooks, "vision_cache", lambda key, compute: kept.setdefault(key, compute()))
    half, less = llava.sweep([chart(1)], TEXT, [ToMe(0.5), ToMe(0.2)], 1)
    assert not torch.allclose(half.first_logits, less.first_logits) and (count := len(kept))
    llava.sweep([chart(1)], TEXT, [Longest(layer=1)], 1)
    assert len(kept) == count


@dataclass(frozen=True)
class Doing(TowerStep):
    edit: object

    def __call__(self, patches, seen):
        return self.edit(patches, seen)


@dataclass(frozen=True)
class With(Method):
    step: object

    def tower_steps(self):
        return [self.step]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Doing(0, lambda patches, seen: seen.keys()), "no layer has attended yet"),
        (Doing(1, lambda patches, seen: patches.states), "returned Tensor, not Patches"),
        (Doing(1, lambda patches, seen: patches.keep(patches.order < 0)), "at least one patch"),
        (Doing(1, lambda patches, seen: patches.merge(patches.order.roll(1))), "itself joins another"),
        (Doing(1, lambda patches, seen: patches.replace(states=patches.states / 0)), "not finite"),
        (Doing(3, None), "outside this model's tower, which has 2 layers"),
        (Cut(1), "is not a TowerStep"),
    ],
)
def test_a_faulty_step_is_named_and_leaves_the_tower_as_it_was(llava, step, message):
    image = Image.new("RGB", (24, 24))
    before = llava.sweep([image], TEXT, [Method()], 2)
    with pytest.raises(InputError, match=message):
        llava.sweep([image], TEXT, [With(step)], 2)
    assert llava.sweep([image], TEXT, [Method()], 2) == before


def test_a_family_that_does_not_describe_its_tower_is_refused_with_the_reason(llava, monkeypatch):
    monkeypatch.setattr(type(llava.family), "why_no_tower_steps", "its tower is a pyramid")
    with pytest.raises(InputError, match=r"ToMe\(0.5\) does not suit this model: its tower is a pyramid"):
        llava.sweep([chart(1)], TEXT, [ToMe(0.5)])


@pytest.mark.parametrize(
    ("rows", "tolerance", "stands"),
    [
        ([[1, 1, 2], [1, 1, 2]], 0, [0, 0, 2, 0, 0, 2]),  # The last is predicted from above, past an edge.
        ([[1, 2], [3, 2]], 0, [0, 1, 2, 3]),  # Without that edge, it is predicted from the left.
        ([[0, 2, 4, 6]], 3, [0, 0, 2, 2]),  # A slow ramp does not drift away from what stands for it.
    ],
)
def test_pixel_prune_by_hand(rows, tolerance, stands):
    blocks = torch.tensor(rows, dtype=torch.uint8).view(-1, 1).numpy()
    assert _predicted(blocks, [0] * len(blocks), len(rows[0]), tolerance) == stands


def test_merging_keeps_the_sum_of_the_grid_and_dropping_borrows_the_nearest_state():
    order, cells = torch.arange(6), torch.cartesian_prod(torch.arange(1), torch.arange(6))
    whole = Patches(order[:, None] * 1.0, torch.ones(6), cells, order * 0, order, order, order < 0)
    merged = whole.merge(torch.tensor([1, 1, 1, 3, 4, 5])).merge(torch.tensor([1, 1, 2, 3]))
    assert merged.states[merged.owner, 0].tolist() == [1.5] * 4 + [4, 5] and merged.size.tolist() == [4, 1, 1]
    kept = whole.keep((order == 0) | (order == 5))
    assert kept.states[kept.owner, 0].tolist() == [0, 0, 0, 5, 5, 5] and kept.dropped.sum() == 4


def test_a_large_group_has_its_mean_in_bfloat16_too():
    order, states = torch.arange(1000), torch.ones(1000, 1, dtype=torch.bfloat16).index_fill(0, torch.tensor(0), 9)
    whole = Patches(states, torch.ones(1000), order.repeat(2, 1).T, order * 0, order, order, order < 0)
    assert whole.merge(order * 0).states.item() == pytest.approx(1.008, abs=0.004)
