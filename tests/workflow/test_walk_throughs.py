"""The walk-throughs' own files and commands, with a tiny model in place of SmolVLM."""

import runpy
from pathlib import Path

import polars as pl
import yaml

from in_process import make, steady_clock
from visual_depth import load_cut
from visual_depth.cli import main, parser
from visual_depth.config.files import BUNDLE, load_config
from visual_depth.study.study import Pair, Study
from walk_through import blocks, commands


def test_finding_a_saving_leads_from_drawn_labels_to_an_answer(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = "docs/find-a-saving.md"
    exec(blocks(page, "python")[0], {})
    init, preview, plan, *_ = commands(page)
    init[init.index("--model") + 1] = str(tiny_folder("smolvlm"))
    assert [main(init), main(preview), main(plan)] == [0, 0, 0]
    said = " ".join(capsys.readouterr().out.split())
    shown_preview, shown_warning, *_ = (" ".join(block.split()) for block in blocks(page, "text"))
    assert shown_preview in said and shown_warning in said

    config = yaml.safe_load("".join(Path("my.yaml").read_text().splitlines(True)[:-1]) + blocks(page, "yaml")[0])
    config["datasets"][0]["limit"] = 2
    make(config, "tables/best_setting.parquet")
    assert pl.read_parquet("results/tables/best_setting.parquet")["runs_in"].to_list() == ["any engine", "visual-depth"]


def test_every_command_in_the_manual_has_only_options_that_exist():
    pages = ["README.md", *(page.relative_to(BUNDLE) for page in BUNDLE.glob("docs/*.md"))]
    found = [command for page in pages for command in commands(page)]
    assert len(found) > 30
    for command in found:
        _, others = parser().parse_known_args(command)
        assert not others or command[0] == "run", command


def test_the_config_for_a_server_has_the_settings_that_are_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "docs/find-a-saving-on-a-server.md"
    exec(blocks("docs/find-a-saving.md", "python")[0], {})
    assert main(commands(page)[0]) == 0
    config = yaml.safe_load("".join(Path("server.yaml").read_text().splitlines(True)[:-1]) + blocks(page, "yaml")[0])
    Path("server.yaml").write_text(yaml.safe_dump(config))
    labels = [
        each.label for each in Study(load_config(Path("server.yaml"))).methods(Pair("smolvlm", "questions")).settings
    ]
    assert len(labels) == 3 and f"Use {labels[-1]}." in blocks(page, "text")[0]


def test_extracting_fields_leads_from_drawn_pdfs_to_a_score_for_each_field(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = "docs/extract-fields.md"
    exec(blocks(page, "python")[0], {})
    init, preview, _, table, _ = commands(page)
    init[init.index("--model") + 1] = str(tiny_folder("smolvlm"))
    assert [main(init), main(preview)] == [0, 0]
    assert " ".join(blocks(page, "text")[0].split()) in " ".join(capsys.readouterr().out.split())

    config = yaml.safe_load("".join(Path("my.yaml").read_text().splitlines(True)[:-1]) + blocks(page, "yaml")[0])
    config["datasets"][0] |= {"limit": 4, "max_new_tokens": 4}
    with steady_clock():
        make(config, "tables/subsets.parquet", "tables/methods.parquet")
    assert main(table) == 0 and "field:date" in capsys.readouterr().out
    assert main(["export", "results", "best", "--setting", "Resolution(0.5)"]) == 0
    monkeypatch.setattr("sys.argv", ["run.py", "invoices/0.pdf"])
    capsys.readouterr()
    runpy.run_path("best/run.py", run_name="__main__")
    assert capsys.readouterr().out.strip() == load_cut("best").answer(["invoices/0.pdf"])
