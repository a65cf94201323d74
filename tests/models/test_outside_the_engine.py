"""Qwen3.5, Gemma 4 and a family that the project never names, against stock `generate` called by hand."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

import visual_depth as vd
from in_process import jobs_of, make
from oracle import Oracle
from tiny_models import OUTSIDE_THE_ENGINE, chart, picture
from tower_oracle import TowerOracle
from visual_depth.backends.checking import largest_difference
from visual_depth.backends.engine.instruments import count_flops
from visual_depth.backends.stock.whole import StockModel
from visual_depth.cli import main
from visual_depth.families.family import Features
from visual_depth.paper.stages import notices
from visual_depth.requests import Greedy, Letter, Request, Turn

TEXT = "What is this?"
PROMPTS = [([chart(1)], TEXT), ([], "Why?"), ([chart(2, 70, 24), picture(3, 24, 50)], TEXT * 2), ([picture(4)], "?")]
KNOWN = [name for name in OUTSIDE_THE_ENGINE if name != "pixtral"]


class Stock(Oracle):
    def inputs(self, images, text, **options):
        content = [{"type": "image"}] * len(images) + [{"type": "text", "text": text}]
        messages = [{"role": "user", "content": content}]
        chat = self.processor.apply_chat_template(messages, add_generation_prompt=True).removesuffix("<think>")
        return self.processor(text=[chat], images=[images] if images else None, return_tensors="pt", **options)

    def reply(self, inputs, tokens=5):
        """Its tokens, and the log-probability of the first."""
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "output_logits": True, "return_dict_in_generate": True}
        output = self.model.generate(**inputs, **greedy, max_new_tokens=tokens)
        written = self.up_to_the_end(output.sequences[0, inputs["input_ids"].shape[1] :].tolist())
        return written, pytest.approx(float(output.logits[0].log_softmax(-1).max()), abs=2e-4)


@pytest.fixture(scope="module")
def both(tiny_folder):
    return cache(lambda kind: (vd.load_model(tiny_folder(kind), device="cpu"), Stock.load(tiny_folder(kind))))


def said(reply):
    return reply.token_ids, reply.log_probabilities[0]


def replies(model, method, prompts=PROMPTS):
    return model.replies([Request(Turn(tuple(images), text), method, Greedy(5)) for images, text in prompts])


@pytest.mark.parametrize("kind", OUTSIDE_THE_ENGINE)
def test_a_batch_of_unlike_prompts_gets_stock_replies(kind, both):
    model, stock = both(kind)
    assert list(map(said, replies(model, vd.Method()))) == [stock.reply(stock.inputs(*each)) for each in PROMPTS]
    assert model._takes_batches
    (small,) = replies(model, vd.Downscale(24), PROMPTS[:1])
    assert said(small) == stock.reply(stock.inputs([chart(1).resize((24, 16))], TEXT))
    (same,) = replies(model, vd.Downscale(1000), PROMPTS[:1])
    assert said(same) == stock.reply(stock.inputs(*PROMPTS[0]))
    (letter,) = model.replies([Request(Turn((chart(1),), TEXT), vd.Method(), Letter("AB"))])
    assert letter.text in "AB" and 0 < letter.letter_mass < 1


def test_a_model_that_mishandles_padding_answers_one_prompt_at_a_time(tiny_folder, both):
    model, stock = vd.load_model(tiny_folder("pixtral")), both("pixtral")[1]
    generate = model.model.generate
    model.model.generate = lambda attention_mask, **given: generate(attention_mask=attention_mask * 0 + 1, **given)
    prompts = [([picture(1)], "?" * length) for length in (1, 30)]
    assert list(map(said, replies(model, vd.Method(), prompts))) == [
        stock.reply(stock.inputs(*each)) for each in prompts
    ]
    assert not model._takes_batches


@pytest.mark.parametrize(
    ("kind", "size", "options"), [("qwen3_5", (24, 16), {}), ("gemma4", (72, 48), {"max_soft_tokens": 70})]
)
def test_resolution_turns_the_familys_own_knob(kind, size, options, both):
    model, stock = both(kind)
    base, half = model.sweep([chart(1)], TEXT, [vd.Method(), vd.Resolution(0.5)], 5)
    assert said(half) == stock.reply(stock.inputs([chart(1).resize(size)], TEXT, **options))
    assert half.image_tokens < 0.6 * base.image_tokens and half.trace.vision_flops < 0.6 * base.trace.vision_flops


@dataclass(frozen=True)
class KeepEven(vd.Step):
    def __call__(self, tokens, seen):
        return tokens.keep(~tokens.is_image | (tokens.order % 2 == 0))


@dataclass(frozen=True)
class Even(vd.Method):
    def steps(self, layers):
        return [KeepEven(0)]


@torch.no_grad()
def with_even_tokens(stock, inputs):
    """The others' placeholders are deleted, and the features are handed to `generate`."""
    ids, is_image, model = inputs["input_ids"], stock.is_image(inputs), stock.model.model
    stays, positions = ~is_image | (torch.arange(ids.shape[1]) % 2 == 0), torch.arange(ids.shape[1])[None]
    layout = inputs["image_grid_thw" if hasattr(model, "get_rope_index") else "image_position_ids"]
    if hasattr(model, "get_rope_index"):
        positions = model.get_rope_index(ids, mm_token_type_ids=inputs["mm_token_type_ids"], image_grid_thw=layout)[0]
    features = torch.cat(list(model.get_image_features(inputs["pixel_values"], layout, return_dict=True).pooler_output))
    shorter = {name: inputs[name][:, stays] for name in ("input_ids", "attention_mask", "mm_token_type_ids")}
    seen = BaseModelOutputWithPooling(pooler_output=(features[stays[is_image]],))
    return shorter | {"position_ids": positions[..., stays], "mm_encoder_outputs": {"image": seen}}


@pytest.mark.parametrize("kind", KNOWN)
def test_tokens_that_are_dropped_before_the_decoder_really_leave(kind, both):
    (model, stock), prompts = both(kind), [each for each in PROMPTS if each[0]]
    expected = [stock.reply(with_even_tokens(stock, stock.inputs(*each))) for each in prompts]
    assert list(map(said, replies(model, Even(), prompts))) == expected
    assert expected != [stock.reply(stock.inputs(*each)) for each in prompts]
    undo = vd.apply(stock.model, stock.processor, Even())
    applied = [stock.reply(stock.inputs(*each))[0] for each in prompts]
    undo()
    assert applied == [tokens for tokens, _ in expected]


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4"])
@pytest.mark.parametrize("method", [vd.ToMe(0.5), vd.PixelPrune(0.05, merge=True)], ids=str)
def test_steps_in_the_tower_equal_their_oracle(kind, method, both):
    # On a chart's blank ground, ToMe's similarities tie.
    (model, stock), image = both(kind), picture(1, 72, 48) if isinstance(method, vd.ToMe) else chart(1)
    inputs = stock.inputs([image], TEXT)
    if kind == "gemma4":
        patches = int((inputs["image_position_ids"][0, :, 0] >= 0).sum())
        inputs.update({name: inputs[name][:, :patches] for name in ("pixel_values", "image_position_ids")})
    base, own = model.sweep([image], TEXT, [vd.Method(), method], 5)
    with TowerOracle(stock, inputs).applied(method):
        assert said(own) == stock.reply(inputs)
    assert own.trace.vision_flops < 0.9 * base.trace.vision_flops
    undo = vd.apply(stock.model, stock.processor, method)
    applied = stock.reply(stock.inputs([image], TEXT))
    undo()
    assert said(own) == applied


@pytest.mark.parametrize("kind", KNOWN)
def test_flops_equal_those_that_torch_counts(kind, both):
    """Qwen3.5's recurrence is counted as a kernel does it, and not as transformers' slower fallback does."""
    model, _ = both(kind)
    row = model.row(Request(Turn((picture(1, 200, 20),), TEXT), vd.Method(), Greedy(1)))
    config, spared = model.model.config.text_config, 0
    counted = count_flops(lambda: model._generate([row], lambda _, logits: logits, max_new_tokens=1))
    if kind.startswith("qwen"):
        mixers = [
            layer.linear_attn for layer in model.model.model.language_model.layers if hasattr(layer, "linear_attn")
        ]
        states = torch.zeros(1, row.tokens, config.hidden_size)
        weights = sum(
            each.weight.numel()
            for mixer in mixers
            for each in mixer.modules()
            if type(each) in (torch.nn.Linear, torch.nn.Conv1d)
        )
        recurrence = 3 * config.linear_num_value_heads * config.linear_value_head_dim * config.linear_key_head_dim
        spared = sum(count_flops(lambda mixer=mixer: mixer(states)) for mixer in mixers) - 2 * row.tokens * (
            weights + len(mixers) * recurrence
        )
    assert 1e9 * model.costs(row.trace, 1)["prefill_gflops"] == pytest.approx(counted - spared, rel=0.005)
    images = row.trace.images[0]
    assert vd.decoder_flops(config, images, row.tokens - images).prefill == pytest.approx(counted - spared, rel=0.005)


@pytest.mark.parametrize(
    ("kind", "method", "cause"),
    [
        ("qwen3_5", vd.FastV(0.5), r"FastV\(0.5\) does not suit.*Qwen3.5's layers are recurrent"),
        ("gemma4", vd.Cut(2), r"Cut\(2\) does not suit.*Gemma 4's layers"),
        ("gemma4", vd.Then(vd.ToMe(0.5), vd.ShortV(1, (1,))), "Gemma 4's layers"),
        ("pixtral", vd.KeepRandom(0.5), "its family is unknown"),
        ("pixtral", vd.Resolution(0.5), "use Downscale"),
        ("pixtral", vd.Options(detail="low"), "needs a model with an `endpoint`"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(kind, method, cause, both):
    with pytest.raises(vd.InputError, match=cause):
        both(kind)[0].sweep([chart(1)], TEXT, [method])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4", "pixtral"])
def test_a_search_ends_with_stock_replies_and_an_export_that_runs(
    kind, both, tiny_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for index in range(4):
        chart(index).save(f"{index}.png")
    Path("t.csv").write_text("id,image,question\n" + "\n".join(f"{n},{n}.png,What is {n}?" for n in range(4)))
    config = {
        "models": [{"name": "tiny", "source": str(tiny_folder(kind))}],
        "datasets": [
            {"name": "d", "format": "table", "source": "t.csv", "max_new_tokens": 3, "template": "{question}"}
        ],
        "search": {},
        "methods": ["auto", {"use": "Downscale", "longest_edge": 24}],
    }
    with patch("visual_depth.core.schedules.search.QUICK_TIMING_MS", 0):
        make(config, "tables/best_setting.parquet", "tables/methods.parquet")
    assert any("is left out of geometry, substitution" in line for line in notices(jobs_of(config).study))
    stock, rows = both(kind)[1], pl.read_parquet("results/scores/methods/tiny/d.parquet")
    for size, own in (((72, 48), rows.filter(control="base")), ((24, 16), rows.filter(setting="Downscale(24)"))):
        inputs = [stock.inputs([chart(int(n)).resize(size)], f"What is {n}?") for n in own["sample"]]
        assert len(own) >= 2 and own["token_ids"].to_list() == [stock.reply(each, 3)[0] for each in inputs]
    before_the_decoder = {"ToMe", "PixelPrune", "VisionZip", "SCOPE", "CDPruner", "DivPrune", "Pool", "KeepRandom"}
    assert set(rows["method"]) >= ({"Cascade", "Downscale"} if kind == "pixtral" else before_the_decoder)
    assert "FastV" not in rows["method"]

    assert main(["export", "results", "out", "--setting", "Downscale(24)"]) == 0
    exec(Path("out/run.py").read_text(), lines := {"__file__": "out/run.py", "__name__": "run"})
    sample, text = rows.filter(setting="Downscale(24)")["sample", "text"].row(0)
    assert lines["reply"](lines["opened"](f"{sample}.png"), lines["worded"](f"What is {sample}?")) == text
    main(["verify", "out", "--data", "t.csv", "--limit", "2"])
    assert "plain transformers, float32 on" in capsys.readouterr().out
    assert isinstance(vd.load_cut("out")._backend, StockModel) and main(["check", str(tiny_folder(kind))]) == 0


@pytest.mark.parametrize("kind", KNOWN)
def test_the_towers_rounding_is_not_blamed_on_the_logits_in_bfloat16(kind, tiny_folder, monkeypatch):
    model, turn = vd.load_model(tiny_folder(kind), dtype="bfloat16", device="cpu"), Turn((chart(1), picture(2)), TEXT)
    found, allowed = largest_difference(model, turn, "it")
    assert found < allowed / 4
    see = type(model.family).image_features
    monkeypatch.setattr(type(model.family), "image_features", lambda *given: Features(see(*given).main.flip(0)))
    with pytest.raises(vd.InputError, match=r"self-check failed for it.* in the image features"):
        largest_difference(model, turn, "it")


def test_stock_generate_runs_without_cudnns_attention_which_plans_anew_for_each_length(both, monkeypatch):
    model, allowed = both("pixtral")[0], []
    with model.model.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled())):
        replies(model, vd.Method(), PROMPTS[:1])
    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()
