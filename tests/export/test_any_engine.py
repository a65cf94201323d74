"""The lines in the card of a setting that acts before the decoder, run as they are written."""

import ast
import re
from pathlib import Path

import polars as pl
import pytest
import torch
from transformers import AutoProcessor

from in_process import make
from visual_depth import load_cut
from visual_depth.cli import main
from visual_depth.requests import Turn

SYSTEM = 'Say "hi",\n```\n{{ 7 * 7 }} \\n'


def exported(config_for, family, scale, **keys):
    config = config_for([{"use": "Resolution", "scale": scale}], family, template="{question}", limit=2, **keys)
    make(config, "tables/methods.parquet")
    assert main(["export", "results", "out", "--setting", f"Resolution({scale})"]) == 0
    return re.findall(r"^```python\n(.*?)^```$", Path("out/README.md").read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("family", "scale", "processor"),
    [
        ("smolvlm", 0.5, {"size": {"longest_edge": 128}}),
        ("smolvlm", 0.25, {}),
        ("qwen2_5_vl", 0.5, {"min_pixels": 4096, "max_pixels": 4096}),
        ("internvl", 0.5, {}),
        ("llava_onevision", 0.25, {}),
    ],
)
def test_plain_transformers_gets_the_studys_inputs_and_replies(images, config_for, family, scale, processor):
    _, shared, in_transformers, in_vllm = exported(config_for, family, scale, processor=processor, system=SYSTEM)
    assert "visual_depth" not in shared + in_transformers + in_vllm
    ast.parse(in_vllm)
    exec(shared + in_transformers, lines := {})

    for sample, text in pl.read_parquet("results/tables/methods_samples.parquet")["sample", "text"].iter_rows():
        assert lines["reply"]([images[int(sample)]], f"What is {sample}?") == text
    model, shrunk = load_cut("out"), []
    for given in [*([image] for image in images), images[:2]]:
        turn, theirs = Turn(tuple(given), "Why?", system=SYSTEM), lines["processed"](*lines["prepared"](given, "Why?"))
        ours = model._backend.chat(turn, model.method.image_steps())
        assert all(torch.equal(ours[name], theirs[name]) for name in ours)
        shrunk.append(ours["input_ids"].numel() < model._backend.chat(turn)["input_ids"].numel())
    assert any(shrunk)

    if family == "smolvlm":  # Its saved config alone is enough.
        alone = AutoProcessor.from_pretrained("out")(
            text=[model._backend.chat.text(turn)], images=[given], return_tensors="pt"
        )
        assert torch.equal(alone["pixel_values"], ours["pixel_values"])
        assert (alone["input_ids"] == ours["input_ids"]).all()


def test_a_resolution_that_fixed_lines_could_not_follow_is_applied(images, config_for):
    *_, lines = exported(config_for, "smolvlm", 0.5, processor={"do_resize": False})
    assert "undo = apply(model, processor, Resolution(scale=0.5))" in lines


@pytest.mark.parametrize(
    ("family", "entry", "label"),
    [
        ("smolvlm", {"use": "ToMe", "share": 0.5}, "ToMe(0.5)"),
        (
            "qwen3_vl",
            {
                "use": "Then",
                "first": {"use": "PixelPrune", "tolerance": 0.5},
                "second": {"use": "CDPruner", "share": 0.5},
            },
            "PixelPrune(0.5)+CDPruner(0.5)",
        ),
    ],
)
def test_the_lines_with_apply_give_the_studys_replies(images, config_for, family, entry, label):
    make(config_for([entry], family, template="{question}", limit=3, system=SYSTEM), "tables/methods.parquet")
    assert main(["export", "results", "out", "--setting", label]) == 0
    _, *blocks = re.findall(r"^```python\n(.*?)^```$", Path("out/README.md").read_text(), re.DOTALL | re.MULTILINE)
    exec("".join(blocks), lines := {})
    rows = pl.read_parquet("results/tables/methods_samples.parquet")
    for sample, text in rows["sample", "text"].iter_rows():
        assert lines["reply"]([images[int(sample)]], f"What is {sample}?") == text
    assert len(blocks) == 2 and (rows["text"] != rows["base_text"]).any()


def test_a_cascade_is_judged_against_a_random_mix_and_exported(images, config_for):
    entry = {"use": "Cascade", "first": {"use": "Resolution", "scale": 0.25}, "threshold": [0.03, 0.04, 0.05, 0.06]}
    make(config_for([entry], template="{question}"), "tables/methods.parquet")
    costs = pl.read_parquet("results/tables/method_costs.parquet")
    base, cheap = (costs.filter(setting=each)["gflops"].item() for each in ("base", "Resolution(0.25)"))
    mixed = costs.filter(pl.col("asked_again").is_between(0.1, 0.6)).row(0, named=True)
    rival = pl.read_parquet("results/tables/method_differences.parquet").filter(
        rival="random mix", setting=mixed["setting"]
    )
    shares = dict(zip(*rival["rival_settings", "rival_shares"].row(0), strict=True))
    assert shares["base"] * base + shares["Resolution(0.25)"] * cheap == pytest.approx(mixed["gflops"])

    assert main(["export", "results", "out", "--setting", mixed["setting"]]) == 0
    model, rows = (
        load_cut("out"),
        pl.read_parquet("results/tables/methods_samples.parquet").filter(setting=mixed["setting"]),
    )
    assert [model.answer([images[int(each)]], f"What is {each}?") for each in rows["sample"]] == rows["text"].to_list()
    assert "so it needs `load_cut`" in Path("out/README.md").read_text()
