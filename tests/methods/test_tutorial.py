"""The tutorial's own code, with a tiny model in place of SmolVLM."""

import re
import shlex
import sys
from pathlib import Path

import polars as pl
import yaml

from in_process import make
from tiny_models import picture
from visual_depth.cli import main
from visual_depth.config.files import BUNDLE

PAGE = (BUNDLE / "docs/own-method.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_it_leads_from_an_empty_file_to_a_curve_beside_fastvs(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    method, trial, _, _, config = (
        block.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(tiny_folder("smolvlm")))
        for block in (*blocks("python"), *blocks("yaml"))
    )
    Path("my_methods.py").write_text(method)
    exec(trial, {})
    del sys.modules["my_methods"]
    assert "\nLargest(0.25) " in capsys.readouterr().out

    config = yaml.safe_load(config)
    config["datasets"][0] |= {"task": "short", "limit": 2}  # Captions would need the sentence embedder.
    make(config, "figures/methods.png")
    costs = pl.read_parquet("results/tables/method_costs.parquet")
    ours, theirs = (costs.filter(method=name)["mean_image_tokens"].to_list() for name in ("Largest", "FastV"))
    assert ours == theirs == sorted(ours, reverse=True) and ours[-1] < ours[0]
    assert main([*shlex.split(blocks("sh")[0].splitlines()[1])[1:], "--budgets", "1"]) == 0
    assert "Largest(0.75)" in capsys.readouterr().out


def test_its_step_keeps_the_middle_of_a_tile(llava):
    names = {"__name__": __name__}
    exec(blocks("python")[2], names)
    (reply,) = llava.sweep([picture(1)], "What?", [names["Middle"]()], 1)
    assert set(reply.trace.images) == {5}  # Of three by three, all but the corners.


def test_its_tower_step_drops_blank_patches(llava):
    names, image = {"__name__": __name__}, picture(1, 24, 24)
    exec(blocks("python")[3], names)
    image.paste("white", (0, 0, 24, 8))
    base, reply = llava.sweep([image], "What?", [names["Method"](), names["Flat"]()], 1)
    assert set(reply.trace.images) == {7} and reply.trace.vision_flops < base.trace.vision_flops
