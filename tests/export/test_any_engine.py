"""The lines in the card of a lower resolution, run as they are written."""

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
        ours = model._vlm.chat(turn, model.method.image_steps())
        assert all(torch.equal(ours[name], theirs[name]) for name in ours)
        shrunk.append(ours["input_ids"].numel() < model._vlm.chat(turn)["input_ids"].numel())
    assert any(shrunk)

    if family == "smolvlm":  # Its saved config alone is enough.
        alone = AutoProcessor.from_pretrained("out")(
            text=[model._vlm.chat.text(turn)], images=[given], return_tensors="pt"
        )
        assert torch.equal(alone["pixel_values"], ours["pixel_values"])
        assert (alone["input_ids"] == ours["input_ids"]).all()


def test_no_lines_are_given_where_they_could_not_follow_the_study(images, config_for):
    assert len(exported(config_for, "smolvlm", 0.5, processor={"do_resize": False})) == 1
    assert not list(Path("out").glob("*processor*"))
