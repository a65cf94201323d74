import pytest
import torch

from method_oracle import MethodOracle
from oracle import Oracle
from tiny_models import LAYERS, picture
from visual_depth import Cut, Dart, DivPrune, InputError, Pool, PyramidDrop, Resolution, ShortV, Then, VisionZip
from visual_depth.backends.engine.adapters import new_adapter
from visual_depth.backends.engine.training import Distiller, Example, example_inputs, target_logits
from visual_depth.config.sections import Training
from visual_depth.requests import Turn

ASKED = [([picture(1)], "What is this?"), ([picture(2, 70, 24), picture(3)], "And these?")]
SETTINGS = [
    Resolution(0.5),
    DivPrune(0.5),
    Dart(0.5),
    PyramidDrop(0.5),
    ShortV(2, (1, 3)),
    VisionZip(0.5),
    Then(Resolution(0.75), Pool(0.5)),
]


def test_layers_are_ranked_by_the_divergence_that_freezing_each_causes(llava, tiny_folder):
    oracle, divergence = Oracle.load(tiny_folder("llava"), llava.model.device), torch.zeros(LAYERS)
    for asked in ASKED:
        inputs = oracle.inputs(*asked)
        base = oracle.logits(inputs)[-1].log_softmax(-1).cpu()
        for layer in range(LAYERS):
            own = MethodOracle(oracle, inputs, None).reply(ShortV(1, (layer + 1,)), 1)[1].log_softmax(-1)
            divergence[layer] += own.exp() @ (own - base)
    order = llava.layer_order([*ASKED, ([], "No image.")])
    assert list(order) == (divergence.argsort() + 1).tolist() and order[0] == LAYERS
    with pytest.raises(InputError, match="training sample with an image"):
        llava.layer_order([([], "No image.")])


@pytest.mark.parametrize("method", SETTINGS, ids=lambda method: method.label)
def test_any_method_trains_on_what_it_computes_in_inference(tiny_vlm, method):
    vlm = tiny_vlm("qwen3_vl")
    bases, replies = zip(*(vlm.sweep(*asked, [Cut(LAYERS), method], 1) for asked in ASKED), strict=True)
    inputs = [example_inputs(vlm, method, Turn(tuple(images), text)) for images, text in ASKED]
    base, own = (torch.stack([each.first_logits for each in side]).log_softmax(-1) for side in (bases, replies))

    taught = target_logits(vlm.decoder, [Example.of(vlm, method, each, [5, 6, 7]) for each in inputs], method)
    torch.testing.assert_close(taught[::3].log_softmax(-1).cpu(), own, atol=2e-4, rtol=0)

    torch.manual_seed(0)
    with new_adapter(vlm, rank=4, alpha=8, dropout=0) as adapted:
        training = Training(learning_rate=2e-3, loss="kl", gradient_checkpointing=True)
        distiller = Distiller(vlm.decoder, adapted, method, training, seed=0)
        examples = [Example.of(vlm, method, each, [5]) for each in inputs]
        for _ in range(4):
            distiller.step(examples)
    assert distiller.losses[0] == pytest.approx(float((base.exp() * (base - own)).sum(-1).mean()), rel=1e-2)
    assert distiller.losses[-1] < distiller.losses[0]
