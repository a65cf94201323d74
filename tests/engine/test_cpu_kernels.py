"""The tiny models' layers are too small to be packed, so here they are packed regardless."""

import pytest
import torch

from some_families import on_families
from tiny_models import LAYERS
from visual_depth import Cut, load_model
from visual_depth.backends.engine import weights
from visual_depth.backends.engine.self_check import check
from visual_depth.requests import Turn

TEXT = "What is this?"

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def packed(family, tiny_folder, monkeypatch):
    monkeypatch.setattr(weights, "FEWEST_WEIGHTS", 1)
    return load_model(tiny_folder(family), dtype="float32", device="cpu")


def test_packed_layers_compute_what_stock_ones_do(packed, oracle, images):
    assert check(packed, Turn(tuple(images), TEXT)).size < 1e-4
    cuts = [Cut(1), Cut(LAYERS)]
    expected = [oracle.generate(oracle.inputs(images, TEXT), cut, 6) for cut in cuts]
    assert [reply.token_ids for reply in packed.sweep(images, TEXT, cuts, 6)] == expected


@on_families("smolvlm")
def test_the_tower_spends_no_pass_on_its_gelu_or_on_transposed_states(packed, images):
    layer, activations, contiguous = packed.model.model.vision_model.encoder.layers[0], [], []
    layer.mlp.activation_fn.register_forward_hook(lambda *_: activations.append(None))
    layer.register_forward_pre_hook(lambda _, args: contiguous.append(args[0].is_contiguous()))
    packed.encode(Turn(tuple(images), TEXT))
    assert contiguous and all(contiguous) and not activations
