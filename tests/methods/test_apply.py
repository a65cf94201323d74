"""A setting on a stock model, whose own `generate` must then reply as a study does."""

from copy import deepcopy

import pytest
import torch
from transformers import TextIteratorStreamer, pipeline

import visual_depth as vd
from oracle import Oracle
from tiny_models import chart, picture
from visual_depth.backends.engine.generate import replies_to
from visual_depth.requests import Beams, Request, Turn

TEXT = "What is this?"
PROMPTS = [
    ([chart(1)], TEXT),
    ([], "Why?"),
    ([chart(2, 70, 24), picture(3, 24, 50)], TEXT * 2),
    ([picture(4, 30, 90)], "?"),
]
SETTINGS = [
    vd.ToMe(0.5),
    vd.PixelPrune(0.05),
    vd.KeepRandom(0.5),
    vd.Then(vd.Resolution(0.5), vd.Pool(0.5)),
    vd.Then(vd.ToMe(0.7), vd.SCOPE(0.5)),
]
GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 4}


@pytest.fixture
def stock(family, tiny_vlm, tiny_folder):
    return Oracle.load(tiny_folder(family), tiny_vlm(family).model.device)


def chat(images, text):
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": content}]


def batch_of(stock, prompts):
    texts = [stock.processor.apply_chat_template(chat(*each), add_generation_prompt=True) for each in prompts]
    images = [own for own, _ in prompts]
    options = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
    return stock.processor(text=texts, images=images, **options).to(stock.model.device)


def test_a_padded_batch_gets_the_studys_replies_until_the_setting_is_undone(family, tiny_vlm, stock):
    vlm, before = tiny_vlm(family), stock.logits(stock.inputs(*PROMPTS[0]))
    # OneVision's own processor takes no prompt without images beside others.
    prompts = [each for each in PROMPTS if each[0] or family != "llava_onevision"]
    settings = [each for each in SETTINGS if not each.unsuited(vlm.family)]
    studied = [vlm.sweep(*prompt, settings, 4) for prompt in prompts]
    for setting, replies in zip(settings, zip(*studied, strict=True), strict=True):
        undo = vd.apply(stock.model, stock.processor, setting)
        inputs = batch_of(stock, prompts)
        output = stock.model.generate(**inputs, **GREEDY, output_logits=True, return_dict_in_generate=True)
        undo()
        tokens = [stock.up_to_the_end(row[inputs["input_ids"].shape[1] :].tolist()) for row in output.sequences]
        expected = torch.stack([reply.first_logits for reply in replies])
        torch.testing.assert_close(output.logits[0].cpu(), expected, atol=3e-4, rtol=0, msg=f"{setting} differs")
        assert tokens == [reply.token_ids for reply in replies], setting
    assert torch.equal(stock.logits(stock.inputs(*PROMPTS[0])), before)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_pipelines_streams_beams_and_plain_calls_run_the_setting(family, tiny_vlm, stock):
    setting, (images, text) = vd.Then(vd.Resolution(0.9), vd.PixelPrune(0.05)), PROMPTS[0]
    (reply,) = tiny_vlm(family).sweep(images, text, [setting], 4)
    vd.apply(stock.model, stock.processor, setting)
    inputs, streamer = (
        stock.inputs(images, text),
        TextIteratorStreamer(stock.processor.tokenizer, True, skip_special_tokens=True),
    )
    stock.model.generate(**inputs, **GREEDY, streamer=streamer)
    piped = pipeline("image-text-to-text", model=stock.model, processor=stock.processor, device=stock.model.device)
    (answer,) = piped(text=chat(images, text), generate_kwargs=dict(GREEDY), return_full_text=False)
    assert "".join(streamer).strip().startswith(reply.text) and answer["generated_text"].strip().startswith(reply.text)

    logits = stock.logits(inputs)
    torch.testing.assert_close(logits[-1].cpu(), reply.first_logits, atol=3e-4, rtol=0)
    assert len(logits) == reply.trace.keys[0] < inputs["input_ids"].shape[1]
    assert stock.generate(inputs, None, 4, use_cache=False) == reply.token_ids
    beams = Request(Turn(tuple(images), text), setting, Beams(4, 3))
    assert stock.generate(inputs, None, 4, num_beams=3) == replies_to(tiny_vlm(family), [beams])[0].token_ids


@pytest.mark.parametrize("family", ["smolvlm"])
def test_what_it_cannot_do_is_refused_and_changes_nothing(stock):
    model, processor, inputs = stock.model, stock.processor, stock.inputs(*PROMPTS[0])
    saved = deepcopy(processor.to_dict())
    for setting, reason in [
        (vd.FastV(0.5), "inside the decoder"),
        (vd.ShortV(4, (1, 2, 3, 4)), "inside the decoder"),
        (vd.Cascade(vd.Resolution(0.5), 0.5), "may answer twice"),
        (vd.Then(vd.Resolution(0.5), vd.ToMe(0.5, layer=9)), "outside this model's tower"),
    ]:
        with pytest.raises(vd.InputError, match=reason):
            vd.apply(model, processor, setting)
    assert torch.equal(stock.inputs(*PROMPTS[0])["input_ids"], inputs["input_ids"])

    vd.apply(model, processor, vd.PixelPrune(0.05))
    assert processor.to_dict() == saved
    with pytest.raises(vd.InputError, match="is applied already"):
        vd.apply(model, processor, vd.ToMe(0.5))
    output = model.generate(**inputs, **GREEDY, return_dict_in_generate=True)
    with pytest.raises(vd.InputError, match="cannot go on from the cache"):
        model.generate(output.sequences, **GREEDY, past_key_values=output.past_key_values)
    with pytest.raises(vd.InputError, match="the default cache"):
        model.generate(**inputs, **GREEDY, cache_implementation="static")
