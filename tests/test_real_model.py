"""SmolVLM-256M itself, against stock `generate` and against recorded reference outputs."""

import json

import pytest
from PIL import Image
from skimage import data

from oracle import Oracle
from visual_depth import Cut, Substitute, load_model
from visual_depth.scoring.geometry import measure

SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"
OPTIONS = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def vlm():
    vlm, seen = load_model(SOURCE, dtype="float32", device="cpu", processor=OPTIONS), {}
    vlm.hooks.vision_cache = lambda key, compute: seen[key] if key in seen else seen.setdefault(key, compute())
    return vlm


@pytest.fixture(params=range(3))
def case(request, shared):
    case = json.loads((shared / "reference.json").read_text())["cases"][request.param]
    return case | {"images": [Image.open(shared / path).convert("RGB") for path in case["images"]]}


def test_outputs_match_the_reference(vlm, case):
    variants = [Cut(row["cut"]) for row in case["cuts"]]
    variants += [Substitute(row["modality"], row["source"], row["target"]) for row in case["substitutions"]]
    outputs = vlm.sweep(case["images"], case["prompt"], variants, max_new_tokens=16)
    expected = [(row["text"], row["token_ids"]) for row in case["cuts"] + case["substitutions"]]
    assert [(output.text, output.token_ids) for output in outputs] == expected


def test_geometry_matches_the_reference(vlm, case):
    states = vlm.states(case["images"], case["prompt"])
    assert (states.image.shape[1], states.text.shape[1]) == (case["image_tokens"], case["text_tokens"])
    modalities = {"image": states.image, "text": states.text, "text_without_sink": states.text[:, 1:]}
    ours = {
        (modality, found.layer, found.metric): found.value
        for modality, stack in modalities.items()
        for found in measure(stack.double().numpy())
    }
    for row in case["geometry"]:
        for metric in row.keys() - {"modality", "layer"}:
            assert ours[row["modality"], row["layer"], metric] == pytest.approx(row[metric], abs=1e-3), (
                row,
                metric,
            )


@pytest.mark.parametrize("photos", [["chelsea"], ["coffee", "rocket"]])
def test_every_cut_equals_stock_generate(vlm, photos):
    images, text = [Image.fromarray(getattr(data, name)()) for name in photos], "What is shown?"
    oracle = Oracle.load(SOURCE, **OPTIONS)
    inputs, cuts = oracle.inputs(images, text), [Cut(layer) for layer in range(vlm.layers + 1)]
    with oracle.keeping_vision():
        expected = [oracle.generate(inputs, cut, 5) for cut in cuts]
    assert [output.token_ids for output in vlm.sweep(images, text, cuts, max_new_tokens=5)] == expected
