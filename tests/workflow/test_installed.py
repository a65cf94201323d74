import os
import re
import subprocess
import sys

import yaml

from tiny_study import TinyStudy
from visual_depth.config.files import BUNDLE

OWN = """
import visual_depth

include: visual_depth.SNAKEFILE

rule mine:
    input: "results/figures/truncation.png"
    output: "results/mine.txt"
    run: Path(output[0]).write_text(str(visual_depth.SNAKEFILE))
"""


def test_the_wheel_alone_runs_a_users_rule_and_draws_a_figure_in_a_folder_with_spaces(tiny_folder, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "my packages"
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, BUNDLE], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True)
    study = TinyStudy(tmp_path / "my study", tiny_folder("llava"))
    (study.folder / "Snakefile").write_text(OWN)
    output = study.run("-s", "Snakefile", "results/mine.txt", env=os.environ | {"PYTHONPATH": str(site)})
    assert (study.results / "mine.txt").read_text().startswith(str(site))
    assert str(site / "visual_depth" / "bundle" / "profiles") in output
    assert (study.results / "figures" / "truncation.png").stat().st_size
    assert yaml.safe_load((site / "visual_depth/bundle/slurm/config.yaml").read_text())["executor"] == "submitit"


def test_the_papers_study_has_an_offline_dry_run_that_asks_for_gpus_by_model_size(tmp_path):
    snakemake = [sys.executable, "-m", "snakemake", "all", "--dry-run", "--profile", "slurm"]
    arguments = ["--configfile", "workflow/configs/paper.yaml", "--config", f"results={tmp_path}", "--quiet", "host"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    output = subprocess.check_output([*snakemake, *arguments], cwd=BUNDLE, env=env, text=True, stderr=subprocess.STDOUT)
    assert ["distil", "16"] in [line.split() for line in output.splitlines()]
    jobs = re.findall(r"rule (\w+):.*?wildcards: [^\n]*?model=([\w.-]+).*?\bgpu=(\d+)", output, re.DOTALL)
    assert {
        ("truncation", "llava-1.5-7b", "1"),
        ("truncation", "qwen2.5-vl-72b", "3"),
        ("geometry", "qwen2.5-vl-72b", "0"),
    } <= set(jobs)
