"""A cut's adapter replies after `load_cut` as it did in the study, in four bits too."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from some_families import on_families
from tiny_models import picture
from visual_depth import Cut, InputError, load_cut, load_model
from visual_depth.backends.engine.adapters import new_adapter, save_adapter
from visual_depth.backends.engine.generate import replies_to
from visual_depth.backends.engine.training import Distiller, Example
from visual_depth.config.sections import Training
from visual_depth.requests import Adapter, Greedy, Request, Turn

TURN, CUT = Turn((picture(1),), "What is this?"), Cut(2)


def assert_ships_as_trained(source, folder, **loading):
    vlm = load_model(source, device="cpu", **loading)
    weights = [weight.data.clone() for weight in vlm.model.parameters()]
    torch.manual_seed(0)
    with new_adapter(vlm, rank=4, alpha=8, dropout=0) as adapted:
        distiller = Distiller(vlm.decoder, adapted, CUT, Training(learning_rate=5e-3), seed=0)
        for _ in range(3):
            distiller.step([Example(vlm.encode(TURN), [5, 6, 7])])
        save_adapter(vlm, adapted, folder, CUT, str(source))
    assert distiller.losses[-1] < distiller.losses[0]
    assert all(torch.equal(now.data, before) for now, before in zip(vlm.model.parameters(), weights, strict=True))

    requests = [Request(TURN, CUT, Greedy(6), adapter=adapter) for adapter in (None, Adapter(folder, "digest"))]
    plain, studied = replies_to(vlm, requests, keep_logits=True)
    shipped = load_cut(folder, device="cpu")
    assert shipped.generate(TURN.images, TURN.text, 6) == studied.text
    (reply,) = shipped._backend.sweep(TURN.images, TURN.text, [CUT], 1)
    torch.testing.assert_close(reply.first_logits, studied.first_logits, atol=2e-4, rtol=0)
    assert not torch.allclose(plain.first_logits, studied.first_logits, atol=1e-2)


def test_an_adapter_ships_as_it_was_trained(family, tiny_folder, tmp_path):
    assert_ships_as_trained(tiny_folder(family), tmp_path)


@on_families("smolvlm", "qwen3_vl", "gemma3", "llava_onevision")
def test_an_adapter_on_four_bit_weights_ships_as_it_was_trained(family, tiny_folder, tmp_path):
    assert_ships_as_trained(tiny_folder(family), tmp_path, quantization="nf4")


def test_a_cuts_adapter_adds_to_that_of_a_fine_tuned_four_bit_model(tiny_folder, tmp_path):
    base = AutoModelForImageTextToText.from_pretrained(tiny_folder("llava"))
    torch.manual_seed(0)
    tuning = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(base, tuning).save_pretrained(tmp_path / "tuned")
    assert_ships_as_trained(tmp_path / "tuned", tmp_path / "cut", quantization="nf4")


def test_four_bit_models_that_differ_only_in_their_layers_are_told_apart(tiny_folder, tmp_path):
    other = AutoModelForImageTextToText.from_pretrained(tiny_folder("llava"))
    other.model.language_model.layers[1].mlp.up_proj.weight.data.neg_()
    other.save_pretrained(shutil.copytree(tiny_folder("llava"), tmp_path / "other"))
    vlm = load_model(tiny_folder("llava"), device="cpu", quantization="nf4")
    with new_adapter(vlm, rank=2, alpha=2, dropout=0) as adapted:
        save_adapter(vlm, adapted, tmp_path / "cut", CUT, str(tiny_folder("llava")))
    assert load_cut(tmp_path / "cut", device="cpu").cut == CUT.layer
    with pytest.raises(InputError, match="other weights"):
        load_cut(tmp_path / "cut", source=tmp_path / "other", device="cpu")
