"""A whole study under this checkout's code, beside the same study under an earlier commit's."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from benchmarks.instruments import usage_by_rule
from visual_depth.config.files import BUNDLE, DEMO, read_yaml

STUDY = Path(__file__).with_name("small_study.yaml")


def demo() -> dict[str, Any]:
    return read_yaml(DEMO)


def part_of_the_study(model: str, dataset: str, source: str | None) -> dict[str, Any]:
    """Returns the config of a small study with one model and one dataset, whose `source` may be a local copy."""
    config = read_yaml(STUDY)
    config["models"] = [entry for entry in config["models"] if entry["name"] == model]
    local = {"source": str(Path(source).absolute())} if source else {}
    config["datasets"] = [entry | local for entry in config["datasets"] if entry["name"] == dataset]
    return config


def table(config: Mapping[str, Any], commit: str) -> Iterator[str]:
    """Runs it from nothing under each, and gives the CPU time of each rule and of the whole command."""
    with TemporaryDirectory() as folder:
        (earlier := Path(folder, commit)).mkdir()
        files = subprocess.check_output(["git", "archive", commit], cwd=BUNDLE)
        subprocess.run(["tar", "-x", "-C", earlier], input=files, check=True)
        before, now = (
            _usage(config, code, Path(folder, name)) for code, name in ((earlier, "before"), (BUNDLE, "now"))
        )
    yield f"| rule | CPU s at {commit} | CPU s now | share |\n|---|---|---|---|"
    for rule, seconds in before.items():
        if rule in now and seconds >= 0.01 * before["CPU seconds in all"]:
            yield f"| {rule} | {seconds:,.0f} | {now[rule]:,.0f} | {now[rule] / seconds:.0%} |"


def _usage(config: Mapping[str, Any], checkout: Path, results: Path) -> dict[str, float]:
    (file := results.with_suffix(".json")).write_text(json.dumps({**config, "results": str(results)}))
    command, environment = [sys.executable, "-m", "snakemake", "all", "--configfile", str(file)], dict(os.environ)
    started, worked = time.perf_counter(), sum(os.times()[2:4])
    run = subprocess.run(
        command, cwd=checkout, env=environment | {"PYTHONPATH": str(checkout / "pipeline")}, capture_output=True
    )
    if run.returncode:
        sys.exit(run.stderr.decode())
    rules = usage_by_rule(results)
    return dict(rules["rule", "cpu_seconds"].rows()) | {
        "CPU seconds in all": sum(os.times()[2:4]) - worked,
        "seconds on the clock": time.perf_counter() - started,
        "a worker's peak MB": rules.select(pl.max("megabytes")).item(),
    }
