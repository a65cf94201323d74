import pytest
import torch

from tiny_models import LAYERS
from visual_depth import Cut, decoder_flops
from visual_depth.backends.engine.instruments import count_flops
from visual_depth.backends.engine.meter import measure_decoder
from visual_depth.requests import Turn

TEXT = "What is this?"


@pytest.mark.parametrize("cut", [0, 1, 3, LAYERS])
def test_the_formula_agrees_with_a_counter(vlm, images, cut, monkeypatch):
    monkeypatch.setattr(vlm, "end_tokens", [])
    prompt = vlm.encode(Turn(tuple(images), TEXT))
    monkeypatch.setattr(vlm, "encoder", lambda *_: prompt)
    prefill, whole = (count_flops(lambda n=n: vlm.sweep(images, TEXT, [Cut(cut)], n)) for n in (1, 6))
    flops = decoder_flops(vlm.model.config.text_config, prompt.image_tokens, prompt.text_tokens, 6, cut)
    assert (flops.prefill, flops.decode) == pytest.approx((prefill, whole - prefill), rel=0.02)


def test_the_cache_really_shrinks_with_the_cut(vlm, images):
    prompt = vlm.encode(Turn(tuple(images), TEXT))
    held = [measure_decoder(vlm, prompt, Cut(cut)).cache_bytes for cut in range(LAYERS + 1)]
    tokens = len(prompt.tokens), prompt.text_tokens
    assert held == [vlm.decoder.shape.cached_values(*tokens, cut) * torch.float32.itemsize for cut in range(LAYERS + 1)]
    assert held == sorted(set(held))
