import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from some_families import on_families, on_one_family
from tiny_models import LAYERS, WINDOW, picture
from visual_depth import Cut, FastV, InputError, KeepRandom, Substitute, load_model
from visual_depth.export.exported import CutModel
from visual_depth.requests import Turn

TEXT = "What is this?"
CUTS = [Cut(layer) for layer in range(LAYERS + 1)]
PAIRS = [(source, target) for target in range(LAYERS + 1) for source in range(target)]
GRID = [Substitute(modality, *pair) for modality in ("image", "text") for pair in PAIRS]
IMAGE_SETS = {
    "one": [picture(1)],
    "several": [picture(2, 70, 24), picture(3, 24, 50), picture(4, 32, 32)],
    "none": [],
}


def tokens(outputs):
    return [output.token_ids for output in outputs]


@pytest.mark.parametrize("images", IMAGE_SETS.values(), ids=IMAGE_SETS)
def test_every_cut_equals_stock_generate(vlm, oracle, images):
    inputs = oracle.inputs(images, TEXT)
    outputs = vlm.sweep(images, TEXT, CUTS, max_new_tokens=10)
    assert tokens(outputs) == [oracle.generate(inputs, cut, 10) for cut in CUTS]
    for cut, output in zip(CUTS, outputs, strict=True):
        torch.testing.assert_close(output.first_logits, oracle.logits(inputs, cut)[-1].cpu(), atol=2e-4, rtol=0)
    assert torch.allclose(outputs[0].first_logits, outputs[-1].first_logits, atol=1e-2) == (not images)


@pytest.mark.parametrize("images", [IMAGE_SETS["one"], IMAGE_SETS["several"][:2]], ids=["one", "two"])
def test_every_substitution_equals_stock_generate_when_mixed_with_cuts(vlm, oracle, images):
    inputs = oracle.inputs(images, TEXT)
    with oracle.keeping_vision():
        expected = [oracle.generate(inputs, variant, 4) for variant in GRID + CUTS]
    assert tokens(vlm.sweep(images, TEXT, GRID + CUTS, max_new_tokens=4)) == expected
    assert len(set(map(tuple, expected))) > 5


def test_substitution_controls_equal_stock_generate(vlm, oracle, images):
    controls = [("text", "keep_last"), ("text", "keep_sink"), ("image", "wrong_donor")]
    variants = [Substitute(modality, *pair, control) for modality, control in controls for pair in PAIRS[:4]]
    other = picture(9)
    inputs, donor = oracle.inputs(images, TEXT), oracle.inputs([other], TEXT)
    outputs = vlm.sweep(images, TEXT, variants, max_new_tokens=5, donor=[other])
    assert tokens(outputs) == [oracle.generate(inputs, variant, 5, donor) for variant in variants]


def test_a_donor_of_another_shape_is_made_to_line_up(vlm):
    images = IMAGE_SETS["several"]
    turn = Turn(tuple(images), TEXT, donor=(picture(9, 20, 90),))
    own, donor = vlm.encode(turn).tokens, vlm.encoder(vlm.chat.with_donor(turn, vlm.chat(turn))).tokens
    assert torch.equal(donor.is_image, own.is_image) and torch.equal(donor.positions, own.positions)
    assert not torch.allclose(donor.states, own.states)


def test_cached_decoding_equals_recomputing_the_sequence(vlm, oracle, images):
    inputs = oracle.inputs(images, TEXT)
    for cut, output in zip(CUTS, vlm.sweep(images, TEXT, CUTS, max_new_tokens=8), strict=True):
        logits = oracle.logits(oracle.extended(inputs, output.token_ids), cut)
        assert logits[inputs["input_ids"].shape[1] - 1 : -1].argmax(-1).tolist() == output.token_ids


@on_families("gemma3", "llava_next", "qwen2_vl")
def test_replies_that_outgrow_the_window_equal_recomputing_the_sequence(vlm, oracle, images, monkeypatch):
    inputs, length = oracle.inputs(images, TEXT), WINDOW + 4
    assert WINDOW in vlm.decoder.windows and inputs["input_ids"].shape[1] > WINDOW
    monkeypatch.setattr(vlm, "end_tokens", [])
    for cut, output in zip(CUTS, vlm.sweep(images, TEXT, CUTS, length), strict=True):
        logits = oracle.logits(oracle.extended(inputs, output.token_ids), cut)
        assert logits[-length - 1 : -1].argmax(-1).tolist() == output.token_ids


def test_fastv_keeps_what_the_last_token_attends_to(family, tiny_folder, vlm, oracle, images):
    inputs = oracle.inputs(images, TEXT)
    eager = type(oracle.model).from_pretrained(tiny_folder(family), attn_implementation="eager")
    attention = eager.to(oracle.model.device)(**inputs, output_attentions=True).attentions[1][0, :, -1].mean(0)
    dropped = oracle.is_image(inputs)
    dropped[(attention * dropped).topk(round(0.4 * int(dropped.sum()))).indices] = False
    with oracle.hiding(dropped, 2):
        expected = oracle.generate(inputs)
    assert tokens(vlm.sweep(images, TEXT, [FastV(0.4), Cut(1)], max_new_tokens=8))[0] == expected


def test_a_random_share_runs_from_no_image_to_base(vlm, images):
    variants = [KeepRandom(0), Cut(0), KeepRandom(1), Cut(LAYERS), KeepRandom(0.5, 0), KeepRandom(0.5, 1)]
    none, text_only, every, base, one, other = (output.first_logits for output in vlm.sweep(images, TEXT, variants, 1))
    torch.testing.assert_close((none, every), (text_only, base), atol=2e-4, rtol=0)
    assert not torch.allclose(one, other, atol=1e-3)


def test_states_are_the_residual_stream_before_the_final_norm(vlm, oracle):
    images = IMAGE_SETS["several"]
    inputs = oracle.inputs(images, TEXT)
    expected, is_image = oracle.states(inputs).cpu(), oracle.is_image(inputs).cpu()
    states = vlm.states(images, TEXT)
    torch.testing.assert_close(states.image, expected[:, is_image], atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(states.text, expected[:, ~is_image], atol=2e-4, rtol=1e-4)


def test_control_tokens_in_the_users_text_stay_text(vlm, images):
    placeholder = str(vlm.processor.image_token)
    plain, quoted = (vlm.encode(Turn(tuple(images), text)) for text in (TEXT, f"{placeholder} {TEXT}"))
    assert quoted.image_tokens == plain.image_tokens
    assert quoted.text_tokens > plain.text_tokens + len(placeholder)


def test_bfloat16_stays_close_to_float32(family, tiny_folder, vlm, images):
    narrow = load_model(tiny_folder(family), dtype="bfloat16")
    assert narrow.model.dtype == torch.bfloat16
    for ours, exact in zip(narrow.sweep(images, TEXT, CUTS, 4), vlm.sweep(images, TEXT, CUTS, 4), strict=True):
        assert torch.cosine_similarity(ours.first_logits.float(), exact.first_logits, 0) > 0.98


@pytest.mark.parametrize("variant", [Cut(-1), Cut(LAYERS + 1), Substitute("image", 0, LAYERS + 1)])
@on_one_family
def test_a_variant_beyond_the_depth_is_refused(vlm, images, variant):
    with pytest.raises(InputError, match=rf"0\.\.{LAYERS}"):
        vlm.sweep(images, TEXT, [variant])


@on_one_family
def test_a_reply_of_no_tokens_is_refused_by_sweeps_and_exported_cuts(vlm, images):
    with pytest.raises(InputError, match="max_new_tokens is at least 1"):
        vlm.sweep(images, TEXT, [Cut(1)], 0)
    with pytest.raises(InputError, match="max_new_tokens is at least 1"):
        CutModel(vlm, Cut(1)).generate(images, TEXT, 0)


@on_one_family
def test_python_calls_see_the_picture_that_a_person_sees(vlm):
    upright = picture(1, 48, 32)
    sideways = upright.rotate(90, expand=True)
    sideways.getexif()[ExifTags.Base.Orientation] = 6
    hidden = upright.convert("RGBA")
    hidden.putalpha(0)
    grey = upright.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for given, seen in ((sideways, upright), (hidden, Image.new("RGB", upright.size, "white")), (deep, grey)):
        assert torch.equal(vlm.states([given], TEXT).image, vlm.states([seen.convert("RGB")], TEXT).image)
    assert torch.equal(*(vlm.sweep([image], TEXT, [Cut(2)], 1)[0].first_logits for image in (sideways, upright)))
    assert len(set(CutModel(vlm, Cut(2)).generate_batch([([sideways], TEXT), ([upright], TEXT)], 6))) == 1
