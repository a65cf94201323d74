"""What the real workflow's jobs would ask of a cluster."""

import os
import re
import subprocess
import sys

import yaml

from visual_depth.config.files import BUNDLE


def requests(tmp_path, resources, *flags):
    """Each job's threads and resources in a dry run, by rule and model."""
    paper = yaml.safe_load((BUNDLE / "workflow/configs/paper.yaml").read_text())
    first, second = paper["models"][:2]
    models = [first | {"name": "own", "resources": resources}, second | {"name": "plain"}]
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(paper | {"models": models, "datasets": paper["datasets"][:1]}))
    command = [sys.executable, "-m", "snakemake", "fig_truncation", "fig_geometry", "--dry-run", "--profile", "slurm"]
    command += ["--configfile", tmp_path / "my.yaml", "--config", f"results={tmp_path}", "--quiet", "host", *flags]
    command += ["--cores=64"]  # A dry run would assume one.
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    output = subprocess.check_output(command, cwd=BUNDLE, env=env, text=True, stderr=subprocess.STDOUT)
    jobs = {}
    for block in output.split("\n["):
        if job := re.search(r"^rule (\w+):.*wildcards: [^\n]*model=(\w+)", block, re.DOTALL | re.MULTILINE):
            threads = re.search(r"threads: (\d+)", block)
            asked = re.findall(r"(\w+)=([^,\n]+)", block.partition("resources:")[2])
            jobs[job[1], job[2]] = dict(asked, threads=threads[1] if threads else "1")
    return jobs


def test_a_models_cpus_hold_for_all_its_jobs_and_its_account_for_no_other_model(tmp_path):
    own = {"cpus_per_task": 2, "slurm_account": "mine"}
    jobs = requests(tmp_path, own, "--default-resources", "slurm_account=lab")
    for rule in ("truncation", "activations", "geometry", "score"):
        assert (jobs[rule, "own"]["threads"], jobs[rule, "plain"]["threads"]) == ("2", "4")
    assert [jobs["truncation", name]["slurm_account"] for name in ("own", "plain")] == ["mine", "lab"]


def test_three_limits_fit_every_job_to_the_nodes(tmp_path):
    limits = ["--max-threads=3", "--resources", "mem_mb=3000", "runtime=30"]
    jobs = requests(tmp_path, {"cpus_per_task": 8}, *limits)
    for job in (jobs[rule, name] for rule in ("truncation", "score", "geometry") for name in ("own", "plain")):
        assert (job.get("cpus_per_task", job["threads"]), job["mem_mb"], job["runtime"]) == ("3", "3000", "30")
