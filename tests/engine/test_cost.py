import pytest

from tiny_models import LAYERS
from visual_depth import Cut, decoder_flops
from visual_depth.backends.engine.instruments import count_flops
from visual_depth.backends.engine.prefill import Path, prefill
from visual_depth.requests import Turn

TEXT = "What is this?"


@pytest.mark.parametrize("cut", [0, 1, 3, LAYERS])
def test_the_formula_agrees_with_a_counter(vlm, images, cut, monkeypatch):
    monkeypatch.setattr(vlm, "end_tokens", [])
    prompt = vlm.encode(Turn(tuple(images), TEXT))
    monkeypatch.setattr(vlm.encoder, "together", lambda _, views, in_batch: [(view, prompt) for view in views])
    first, whole = (count_flops(lambda n=n: vlm.sweep(images, TEXT, [Cut(cut)], n)) for n in (1, 6))
    flops = decoder_flops(vlm.model.config.text_config, prompt.image_tokens, prompt.text_tokens, 6, cut)
    assert (flops.prefill, flops.decode) == pytest.approx((first, whole - first), rel=0.02)


def test_the_cache_really_shrinks_with_the_cut(vlm, images):
    prompt = vlm.encode(Turn(tuple(images), TEXT))
    prefills = [prefill(vlm.decoder, [Path(prompt, Cut(cut))], counted=True) for cut in range(LAYERS + 1)]
    held = [each.cache.nbytes for each in prefills]
    assert held == [vlm.costs(each.trace(0), 1)["cache_bytes"] for each in prefills]
    assert held == sorted(set(held))


def test_the_text_before_the_image_is_computed_once_for_rows_that_run_together(vlm, images):
    prompt = vlm.encode(Turn(tuple(images), TEXT, system="Be brief."))
    rows = []
    with vlm.decoder.layers[-1].register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1])):
        prefill(vlm.decoder, [Path(prompt, Cut(cut)) for cut in range(3)])
    assert len(prompt.prefix) == int(prompt.tokens.is_image.int().argmax()) > 0
    assert rows == [3 * prompt.text_tokens - 2 * len(prompt.prefix)]


def test_a_cuts_trace_follows_from_bases(vlm, images):
    traces = [reply.trace for reply in vlm.sweep(images, TEXT, [Cut(cut) for cut in range(LAYERS + 1)], 1)]
    assert traces == [traces[LAYERS].cut_at(cut) for cut in range(LAYERS + 1)]
