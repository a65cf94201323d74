"""`Precision` and `Model`, against stock transformers loaded in that precision or as that model."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoModelForImageTextToText, AutoProcessor

from in_process import counting
from stock_models import stock
from tiny_models import LAYERS, picture
from visual_depth import (
    Cascade,
    Cut,
    InputError,
    Method,
    Model,
    Precision,
    Resolution,
    Then,
    ToMe,
    apply,
    load_model,
)
from visual_depth.backends.engine.kernels import Int8Product, this_cpu
from visual_depth.families.family import OnServer
from visual_depth.families.flops import Trace
from visual_depth.methods.registry import as_entry, from_entry
from visual_depth.methods.suits import changes_weights, why_unsuited
from visual_depth.requests import Adapter, Greedy, Request, Turn, key_of

IMAGE, TEXT, TOKENS = picture(0, 80, 60), "What is this?", 6
INT8 = Precision(tower="int8")
on_cpu = partial(load_model, dtype="float32", device="cpu")
needs_int8 = pytest.mark.skipif(not this_cpu().has_int8, reason="this CPU has no int8 kernel")


def by_stock(model, folder, image=IMAGE, text=TEXT, tokens=TOKENS, **options):
    """Returns the tokens before the end token, and the first logits."""
    processor = AutoProcessor.from_pretrained(folder)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    chat = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[chat], images=[[image]], return_tensors="pt", **options).to("cpu", model.dtype)
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": tokens}
    output = model.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
    written = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return [each for each in written if each not in model.generation_config.eos_token_id], output.logits[0][0].float()


def reply_under(vlm, setting):
    return vlm.sweep([IMAGE], TEXT, [setting], TOKENS)[0]


def distance(reply, logits):
    return float((reply.first_logits.float() - logits).abs().max())


def test_a_setting_says_whether_any_pass_changes_the_weights(shallow):
    changing = [
        INT8,
        Then(ToMe(0.5), Model(shallow)),
        Cascade(Cut(1), 0.5, then=INT8),
        Then(Cascade(INT8, 0.5), Cut(1)),
    ]
    assert all(map(changes_weights, changing))
    assert not any(map(changes_weights, [Method(), Then(Cut(1), ToMe(0.5)), Cascade(Cut(1), 0.5)]))


def test_another_model_answers_as_stock_transformers_does_beside_base(tiny_folder, shallow):
    vlm, done = on_cpu(tiny_folder("llava")), []
    vlm.on_progress = done.append
    with counting() as counts:
        base, other, cut = vlm.sweep([IMAGE], TEXT, [Cut(LAYERS), Model(shallow), Then(Model(shallow), Cut(1))], TOKENS)
        assert sum(done) == pytest.approx(3) and reply_under(vlm, Model(shallow)) == other
    assert counts["loads"] == 1
    for reply, folder in ((base, tiny_folder("llava")), (other, shallow)):
        tokens, logits = by_stock(stock(folder), folder)
        assert reply.token_ids == tokens and distance(reply, logits) < 2e-4
    assert cut.token_ids == reply_under(on_cpu(shallow), Cut(1)).token_ids != other.token_ids
    with pytest.raises(InputError, match=r"depth of 0\.\.2 layers"):
        reply_under(vlm, Then(Model(shallow), Cut(3)))


def test_another_model_gets_bases_processor_options_unless_it_has_its_own(tiny_folder, shallow):
    vlm, model = on_cpu(tiny_folder("smolvlm"), processor={"do_image_splitting": False}), stock(shallow)
    whole, tiled = reply_under(vlm, Model(shallow)), reply_under(vlm, Model(shallow, processor={}))
    assert distance(whole, by_stock(model, shallow, do_image_splitting=False)[1]) < 2e-4
    assert distance(tiled, by_stock(model, shallow)[1]) < 2e-4 and tiled.image_tokens > whole.image_tokens
    with pytest.raises(InputError, match=r"do_image_splitting.*`processor: \{\}`"):
        reply_under(vlm, Model(tiny_folder("llava")))


@pytest.mark.parametrize(("base", "dtype"), [("bfloat16", "float32"), ("float32", "float16"), ("float32", "bfloat16")])
def test_another_dtype_answers_as_the_checkpoint_loaded_in_it(tiny_folder, base, dtype):
    folder = tiny_folder("llava")
    unchanged, reply = on_cpu(folder, dtype=base).sweep([IMAGE], TEXT, [Method(), Precision(dtype=dtype)], TOKENS)
    _, logits = by_stock(AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype), folder)
    assert distance(reply, logits) < {"float32": 2e-4, "float16": 0.02, "bfloat16": 0.15}[dtype]
    assert torch.equal(reply.first_logits, reply_under(on_cpu(folder, dtype=dtype), Method()).first_logits)
    assert distance(reply, unchanged.first_logits) > 1e-3


def test_a_4_bit_decoder_answers_as_bitsandbytes_does(tiny_folder):
    pytest.importorskip("bitsandbytes")
    folder = tiny_folder("llava")
    reply, (tokens, logits) = (
        reply_under(on_cpu(folder), Precision(decoder="nf4")),
        by_stock(stock(folder, True), folder),
    )
    assert reply.token_ids == tokens and distance(reply, logits) < 1e-3 < distance(
        reply, by_stock(stock(folder), folder)[1]
    )
    with pytest.raises(InputError, match="4 bits already"):
        reply_under(on_cpu(folder, quantization="nf4"), Precision(decoder="nf4"))


def rounded(values, levels):
    scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / levels
    return (values / scales).round() * scales


@needs_int8
@pytest.mark.parametrize("rows", [1, 37, 300])
def test_the_int8_product_is_the_float_product_of_rounded_factors(rows):
    torch.manual_seed(0)
    layer = nn.Linear(96, 40).requires_grad_(False)
    given = torch.randn(rows, 96) * torch.logspace(-3, 3, rows)[:, None]
    # The largest factors, all of one sign, are what overflows a CPU without VNNI.
    layer.weight[0], given[0] = 0.3, 5
    given[1:2] = 0
    found, scale = Int8Product(layer)(given[None])[0], given.abs().amax(1, keepdim=True) + 1
    expected = nn.functional.linear(rounded(given, 127), rounded(layer.weight, 63), layer.bias)
    torch.testing.assert_close(found / scale, expected / scale, atol=1e-3, rtol=0)
    torch.testing.assert_close(found / scale, layer(given) / scale, atol=0.02, rtol=0)


@needs_int8
@pytest.mark.parametrize("family", ["llava", "smolvlm", "qwen3_vl", "internvl", "gemma4"])
def test_the_int8_tower_is_the_stock_tower_with_rounded_factors(family, tiny_folder):
    vlm, model, features = on_cpu(tiny_folder(family)), stock(tiny_folder(family)), []
    for layer in (each for block in vlm.family.tower(model).layers for each in block.modules()):
        if type(layer) is nn.Linear:
            layer.weight.data = rounded(layer.weight.data, 63)
            layer.register_forward_pre_hook(lambda _, given: rounded(given[0], 127))
    vlm.keep_features_in(lambda key, compute: features.append(found := compute()) or found)
    vlm.hooks.counts_flops = False
    with counting() as counts:
        for setting in (Method(), INT8, Method()):
            reply_under(vlm, setting)
    inputs, (before, own, after) = vlm.chat(Turn((IMAGE,), TEXT)), (each[0] for each in features)
    with torch.no_grad():
        expected = vlm.family.image_features(
            model, {key: inputs[key] for key in inputs.keys() & vlm.family.vision_inputs}
        )
    assert (own - expected.main).norm() < 0.25 * (before - expected.main).norm()
    assert torch.equal(before, after) and not counts["loads"]


@needs_int8
def test_the_int8_tower_of_a_bfloat16_model_stays_near_it(tiny_folder):
    base, own = on_cpu(tiny_folder("llava"), dtype="bfloat16").sweep([IMAGE], TEXT, [Method(), INT8], 1)
    assert 0 < distance(own, base.first_logits) < 0.2 * base.first_logits.std()


@needs_int8
def test_settings_in_one_sweep_and_one_cache_answer_as_each_does_alone(tiny_folder):
    folder, cache = tiny_folder("smolvlm"), {}
    variants = [Method(), INT8, Precision(dtype="float16"), Model(tiny_folder("smolvlm", 1))]
    variants.append(Then(variants[-1], INT8))
    settings = [*variants, *(Then(each, ToMe(0.5, layer=2)) for each in variants)]
    vlm = on_cpu(folder)
    vlm.keep_features_in(lambda key, compute: cache[key] if key in cache else cache.setdefault(key, compute()))
    together, uncached = vlm.sweep([IMAGE], TEXT, settings, 1), on_cpu(folder)
    for setting, reply in zip(settings, together, strict=True):
        alone = uncached.sweep([IMAGE], TEXT, [setting], 1)[0]
        assert distance(reply, alone.first_logits) < (0.01 if "float16" in setting.label else 1e-4), setting
        assert reply.trace == alone.trace
    assert together[1].trace == together[0].trace and distance(together[1], together[0].first_logits) > 1e-3
    assert sum(not key.endswith("-operations") for key in cache) == len(settings)


@pytest.mark.parametrize("family", ["shallow", "qwen3_5"])
def test_a_stored_trace_is_priced_as_its_own_model_without_loading_it(family, tiny_folder, shallow):
    folder = shallow if family == "shallow" else tiny_folder(family)
    vlm, other, fresh = on_cpu(tiny_folder("llava")), on_cpu(folder), on_cpu(tiny_folder("llava"))
    replies = vlm.sweep([IMAGE], TEXT, [Method(), Model(folder), Cascade(Model(folder), 0), Cascade(Model(folder), 1)])
    with counting() as counts:
        base, own, sure, unsure = (fresh.costs(Trace.from_json(each.trace.to_json()), 4) for each in replies)
    assert own == sure == other.costs(reply_under(other, Method()).trace, 4) != base and not counts["loads"]
    assert unsure["gflops"] == pytest.approx(own["gflops"] + base["gflops"]) and unsure.keys() == base.keys()
    assert unsure["cache_bytes"] == max(own["cache_bytes"], base["cache_bytes"])
    assert replies[2].text == replies[1].text != replies[3].text == replies[0].text


def test_a_narrower_dtype_halves_the_cache_and_keeps_the_flops(llava):
    base, own = (llava.costs(reply_under(llava, each).trace, 4) for each in (Method(), Precision(dtype="float16")))
    assert own == base | {"cache_bytes": base["cache_bytes"] / 2}


@needs_int8
def test_only_bases_own_weights_are_compared_on_the_first_token(tiny_folder, shallow):
    turn = Turn((IMAGE,), TEXT)
    requests = [Request(turn, each, Greedy(2), reference=turn) for each in (INT8, Model(shallow))]
    int8, other = on_cpu(tiny_folder("llava")).replies(requests)
    assert int8.first_token_kl > 0 and other.first_token_kl is None


@needs_int8
def test_a_variants_whole_reply_is_timed_with_a_tower_pass_of_its_own(tiny_folder):
    vlm, settings = on_cpu(tiny_folder("llava")), [Method(), INT8, Model(tiny_folder("llava", 1))]
    timings = vlm.time(Request(Turn((IMAGE,), TEXT), Method(), Greedy(TOKENS)), settings)
    assert len({each.vision_ms for each in timings.values()}) == 3
    for setting, timing in timings.items():
        assert timing.reply.token_ids == reply_under(vlm, setting).token_ids
        assert timing.vision_ms > 0 and timing.decode_ms > 0 and timing.vision_ms + timing.decode_ms < timing.ms


def test_what_would_equal_base_or_cannot_run_is_refused(tiny_folder, shallow, tmp_path):
    vlm = on_cpu(tiny_folder("llava"))
    for setting, cause in [
        (Precision(dtype="float32"), "base runs in float32 already"),
        (Cascade(Precision(dtype="float32"), 0.5), "base runs in float32 already"),
        (Model(shutil.copytree(tiny_folder("llava"), tmp_path / "copy")), "base's own weights"),
        (Model(tiny_folder("pixtral")), "family of .* is unknown"),
        (Precision(dtype="float16", tower="int8"), "float32 or bfloat16"),
    ]:
        with pytest.raises(InputError, match=cause):
            reply_under(vlm, setting)
    with pytest.raises(InputError, match="base runs in float32 already"):
        list(vlm.answer([Request(Turn((), TEXT), Precision(dtype="float32"), Greedy(1))]))
    with pytest.raises(InputError, match="cannot take an adapter"):
        list(vlm.answer([Request(Turn((), TEXT), INT8, Greedy(1), adapter=Adapter(tmp_path, ""))]))
    with pytest.raises(InputError, match="family is unknown"):
        reply_under(on_cpu(tiny_folder("pixtral")), Model(shallow))
    for setting in (INT8, Then(Model(shallow), Resolution(0.5))):
        assert "use Served" in why_unsuited(setting, OnServer(), 0)
        with pytest.raises(InputError, match="runs on other weights"):
            apply(vlm.model, vlm.processor, setting)


def test_bad_parameters_are_refused_when_the_setting_is_made(shallow, tmp_path):
    shutil.copy(shallow / "config.json", tmp_path)
    for made, cause in [
        (Precision, "needs a `dtype`"),
        (lambda: Precision(tower="int4"), "`tower` is int8"),
        (lambda: Model("./nowhere"), "neither a folder nor a Hub id"),
        (lambda: Model(tmp_path), "holds no weights"),
        (lambda: Model(7), "are texts"),
        (lambda: Then(INT8, INT8), "only one of the two may choose the tower"),
        (lambda: Then(Cascade(Model(shallow), 0.5), Model(shallow)), "only one of the two may choose the model"),
    ]:
        with pytest.raises(InputError, match=cause):
            made()


def test_other_weights_in_the_same_folder_get_other_keys(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("llava", 1), tmp_path / "other")
    before = Model(folder)
    shutil.copy(tiny_folder("llava", 2) / "model.safetensors", folder)
    request = Request(Turn((), TEXT), before, Greedy(1))
    assert key_of(request) != key_of(replace(request, method=Model(folder)))
    assert key_of(request) == key_of(replace(request, method=from_entry(json.loads(json.dumps(as_entry(before))))))
    with pytest.raises(InputError, match="not those that the setting Model was made for"):
        reply_under(on_cpu(tiny_folder("llava")), before)


def test_a_hub_model_stays_at_the_commit_that_it_was_made_with(tiny_folder, shallow, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, settings = tmp_path / "models--lab--small", []
    (repository / "refs").mkdir(parents=True)
    for commit, folder in (("a" * 40, shallow), ("b" * 40, tiny_folder("smolvlm"))):
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        settings.append(Model("lab/small"))
    assert [each.label for each in settings] == ["Model('lab/small')"] * 2 and settings[0] != settings[1]
    assert reply_under(on_cpu(tiny_folder("llava")), settings[0]).token_ids == by_stock(stock(shallow), shallow)[0]
