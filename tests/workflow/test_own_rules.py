"""The workflow as a user of Snakemake reads and extends it."""

import re
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import polars as pl
import pytest
from PIL import Image

from tiny_models import LAYERS
from tiny_study import COMMAND, QUESTIONS, TinyStudy
from visual_depth.config.files import BUNDLE
from visual_depth.workflow.jobs import RULES
from visual_depth.workflow.status import Audit
from walk_through import EXTENDING, commands, save_the_extension

SNAKEMAKE = [sys.executable, "-m", "snakemake"]


def said(command, folder, status=0):
    run = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    assert run.returncode == status, run.stdout
    return run.stdout


def test_the_linter_finds_nothing_and_every_rule_is_described():
    assert "good condition" in said([*SNAKEMAKE, "--lint", "--configfile", "workflow/configs/paper.yaml"], BUNDLE)
    rules = {}
    for file in BUNDLE.glob("workflow/rules/*.smk"):
        rules |= dict(re.findall(r'^rule (\w+):\n    """[A-Z].*\."""\n((?:    .*\n)+)', file.read_text(), re.MULTILINE))
    outputs = {
        name: dict(re.findall(r'(\w+)=(?:\w+\()?steps\.(?:result|figure)\("(.*?)"', body))
        for name, body in rules.items()
    }
    assert outputs == {name: rule.outputs for name, rule in RULES.items()}
    assert all(
        set(re.findall(r'(?:inputs|settings|threads|of_model)\(\s*"(\w+)"', body)) == {name}
        for name, body in rules.items()
    )


def test_the_walk_through_adds_a_rule_a_metric_and_a_style(tiny_folder, tmp_path):
    save_the_extension(tmp_path, tiny_folder("smolvlm"))
    dry, real = ([*COMMAND, *command] for command in commands(EXTENDING))
    plan = said(dry, tmp_path)
    jobs = Counter(re.findall(r"^(?:local)?rule (\w+):", plan, re.MULTILINE))
    assert (
        jobs.keys() >= {"probe", "activations", "truncation", "score", "fig_truncation"}
        and plan.count("Job stats") == 1
    )
    assert plan.count("reason: ") == plan.count("resources: ") == jobs.total() and "Reasons" not in plan

    assert "Figures: results/figures" in said(real, tmp_path)
    cosines = np.loadtxt(tmp_path / "results/probes/smolvlm/photos.csv", skiprows=1)
    assert len(cosines) == LAYERS + 1 and cosines[0] == pytest.approx(1) and cosines[-1] < 1
    errors = pl.read_parquet(tmp_path / "results/tables/truncation.parquet").filter(metric="char_error", against="base")
    assert errors["mean"][-1] == 0 < errors["mean"][0]
    assert Image.open(tmp_path / "results/figures/truncation.png").width == round(3.3 * 200)
    assert b"DejaVuSerif" in (tmp_path / "results/figures/truncation.pdf").read_bytes()
    assert {finding.state for finding in Audit(tmp_path / "results").everything()} == {"sound"}

    with (tmp_path / "paper.mplstyle").open("a") as style:
        style.write("font.size: 9\n")
    plan = said(dry, tmp_path)
    assert re.findall(r"^(?:local)?rule (\w+):", plan, re.MULTILINE) == ["fig_truncation"]
    assert "reason: the style's file changed" in plan
    with (tmp_path / "char_error/char_error.py").open("a") as metric:
        metric.write("# An edit.\n")
    rerun = re.findall(r"^(?:local)?rule (\w+):", said(dry, tmp_path), re.MULTILINE)
    assert rerun == ["score", "tables_truncation", "fig_truncation"]


OWN_RULES = """
onstart:
    print("my own start")

rule count:
    input: "results/samples/questions/evaluation.parquet"
    output: "results/{stage}/{split}.txt"
    shell: "test {wildcards.split} != bad && wc -c {input} > {output}"
"""


@pytest.fixture
def study(tiny_folder, tmp_path):
    study = TinyStudy(tmp_path / "study", tiny_folder("llava"), datasets=[QUESTIONS | {"stages": ["geometry"]}])
    study.config["extra"] = {"anything": [1]}
    return study


def test_appended_rules_keep_their_hooks_wildcards_and_errors(study):
    shutil.copytree(BUNDLE / "workflow", study.folder / "workflow")
    (study.folder / "Snakefile").write_text((BUNDLE / "Snakefile").read_text() + OWN_RULES)
    output = study.run("-s", "Snakefile", "--keep-going", "results/my/own.txt", "results/my/bad.txt", status=1)
    assert (study.results / "my/own.txt").exists() and "Error in rule count" in output
    assert "my own start" in output and "Dataset 'questions'" in output and "rule samples" not in output


def test_a_module_is_checked_and_its_steps_can_be_changed_but_not_their_settings(study, tmp_path):
    save_the_extension(tmp_path)
    module = (
        tmp_path / "module.smk"
    ).read_text() + '    resources: mem_mb=1234\n    log: "{model}-{dataset}-{shard}.log"\n'
    (study.folder / "module.smk").write_text(module + '    params: settings={"seed": 1}\n')
    target = "results/activations/tiny/questions/0.parquet"
    assert "rule activations: its inputs and params follow" in study.run("-s", "module.smk", target, status=1)

    (study.folder / "module.smk").write_text(module + OWN_RULES)
    # Plain Snakemake, without our profile.
    output = said(
        [*SNAKEMAKE, target, "results/my/own.txt", "-s", "module.smk", "-c1", "--configfile", "my.yaml"], study.folder
    )
    assert "Dataset 'questions'" in output and list(study.results.glob("studies/my-*.json"))
    assert (study.folder / target).exists() and "done" in (study.folder / "tiny-questions-0.log").read_text()
