import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal

from cluster.toy_study import BRISK, ToyStudy
from in_process import make, outdated
from tiny_study import COMMAND, QUESTIONS, SHORT, TinyStudy
from visual_depth.config.files import BUNDLE, DEMO, read_yaml
from walk_through import EXTENDING, commands, save_the_extension


def training_job(controller, verb):
    """Reads a controller's output until it names the SLURM job that trains cut 2."""
    said = ""
    while not (found := re.search(rf"{verb} distil \(.*cut-2\) as SLURM job (\d+)", said)):
        said += (line := controller.stdout.readline())
        assert line, said
    return found[1]


def test_a_study_that_loses_a_node_and_its_controller_in_mid_training_equals_a_local_one(
    cluster, unbroken, tiny_folder, tmp_path
):
    study = TinyStudy(tmp_path / "my study", tiny_folder("llava"), **SHORT)
    with chdir(study.folder):
        make(study.config, "tables/truncation.parquet")  # Recovery has jobs of the same kinds.
    # One thread each, since the pretend node claims more cores than there are.
    arguments = ["results/tables/recovery.parquet", "--profile=slurm", "--max-threads=1", "--retries=0", *BRISK]
    log = study.results / "logs/distil/tiny/questions/cut-2.log"

    def slurm(*command):
        return subprocess.check_output(command, env=cluster, text=True).strip()

    dead = study.start(*arguments, env=cluster)
    job = training_job(dead, "Submitted")
    os.killpg(dead.pid, signal.SIGKILL)
    dead.communicate()
    assert slurm("squeue", "-h", "-j", job, "-o", "%b").endswith("gpu:1")
    ToyStudy.wait_until(lambda: log.exists() and "from step 1 of" in log.read_text())
    slurm("scontrol", "requeuehold", job)
    ToyStudy.wait_until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")

    heir = study.start(*arguments, "--nolock", env=cluster)
    assert training_job(heir, "Adopted") == job
    slurm("scontrol", "release", job)
    output = heir.communicate(timeout=900)[0]
    assert heir.returncode == 0, output
    assert int(re.search(r"from step (\d+) of", log.read_text())[1]) > 1
    study.assert_same_results(unbroken)


TABLE = "results/tables/truncation.parquet"
ON_THE_CLUSTER = ["--profile", "slurm", "--max-threads=1", "--retries=0", *BRISK]
SNAKEMAKE = [sys.executable, "-m", "snakemake"]


@pytest.fixture
def checkout(tiny_folder, tmp_path):
    """A copy of the workflow, whose demo is the real one with a tiny model, and a user's own file beside it."""
    study = TinyStudy(tmp_path / "checkout", tiny_folder("qwen2_vl"), datasets=[QUESTIONS | {"stages": ["truncation"]}])
    for name in ("workflow", "profiles", "slurm"):
        shutil.copytree(BUNDLE / name, study.folder / name)
    shutil.copy(BUNDLE / "Snakefile", study.folder)
    demo = read_yaml(DEMO)
    demo["models"] = [
        {"name": entry["name"], "source": "./tiny", "stages": entry.get("stages")} for entry in demo["models"]
    ]
    demo["datasets"] = [each | {"limit": 2} for each in demo["datasets"] if each["name"] in ("charts", "labels")]
    for name, config in (("config.yaml", demo), ("my.yaml", study.config)):
        (study.folder / name).write_text(yaml.safe_dump(config))
    return study


@pytest.mark.parametrize(
    ("command", "config"),
    [
        ([*SNAKEMAKE, TABLE, *ON_THE_CLUSTER], "config.yaml"),
        ([*SNAKEMAKE, TABLE, *ON_THE_CLUSTER, "--configfile", "my.yaml"], "my.yaml"),
        ([*COMMAND, "run", "--config", "my.yaml", TABLE, *ON_THE_CLUSTER], "my.yaml"),
    ],
    ids=["the demo", "configfile", "visual-depth run"],
)
def test_each_way_to_start_a_study_gives_its_jobs_the_config_that_was_validated(cluster, checkout, command, config):
    run = subprocess.run(command, cwd=checkout.folder, env=cluster, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0 and "Submitted truncation" in run.stderr, run.stderr
    with chdir(checkout.folder):
        values = read_yaml(Path(config))
        assert not outdated(values, TABLE.removeprefix("results/"))  # Each job wrote this config's settings.
        make(values | {"results": "local"}, TABLE.removeprefix("results/"))
    local = pl.read_parquet(checkout.folder / TABLE.replace("results", "local"))
    assert_frame_equal(checkout.table("truncation"), local, abs_tol=1e-4, rel_tol=1e-3)


def test_the_walk_through_runs_a_users_rule_metric_and_style_on_the_cluster(cluster, tiny_folder, tmp_path):
    save_the_extension(tmp_path, tiny_folder("smolvlm"))
    command = [*COMMAND, *commands(EXTENDING)[-1], *ON_THE_CLUSTER]
    run = subprocess.run(command, cwd=tmp_path, env=cluster, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0 and "Submitted probe" in run.stderr and "Submitted score" in run.stderr, run.stderr
    assert float((tmp_path / "results/probes/smolvlm/photos.csv").read_text().split()[1]) == pytest.approx(1)
    assert "char_error" in pl.read_parquet(tmp_path / TABLE)["metric"]
    assert b"DejaVuSerif" in (tmp_path / "results/figures/truncation.pdf").read_bytes()


def test_a_search_runs_on_the_cluster_from_a_module(cluster, tiny_folder, tmp_path):
    save_the_extension(tmp_path)
    own = {"methods": [{"use": "Cut", "layer": [1, 3]}], "search": {}, "cost": {"timed_samples": 1}}
    study = TinyStudy(tmp_path, tiny_folder("llava"), datasets=[QUESTIONS | {"stages": ["methods"]}], **own)
    said = study.run("-s", "module.smk", "results/tables/best_setting.parquet", *ON_THE_CLUSTER, env=cluster)
    assert "Submitted search" in said and "Too little evidence to tell" in said
    rounds = pl.read_parquet(study.results / "searches/tiny/questions/rounds.parquet")
    assert set(rounds["setting"]) >= {"Cut(1)", "Cut(3)"} and set(study.table("best_setting")["total_images"]) == {4}
