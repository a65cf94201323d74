"""The workflow's time and memory on the demo's charts, and on ten times as many: `python -m benchmarks.scaling`."""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

COUNTS = (8, 80)
RULES = ("activations", "geometry", "truncation", "score")


def study(samples: int) -> dict[str, float]:
    """Seconds in all, then the peak megabytes of each rule's largest job, as Snakemake recorded them."""
    with TemporaryDirectory() as folder:
        charts = {"name": "charts", "format": "demo", "task": "short", "limit": samples, "max_new_tokens": 8}
        Path(folder, "study.yaml").write_text(json.dumps({"datasets": [charts]}))
        command = [Path(sys.executable).with_name("visual-depth"), "run", "--config", "study.yaml"]
        start = time.monotonic()
        subprocess.run([*command, "fig_geometry", "fig_truncation"], cwd=folder, check=True, capture_output=True)
        figures = {"seconds": time.monotonic() - start}
        for rule in RULES:
            records = Path(folder, "results", "logs", rule).rglob("*.tsv")
            figures[f"{rule} MB"] = max(float(pl.read_csv(file, separator="\t")["max_rss"][0]) for file in records)
    return figures


if __name__ == "__main__":
    few, many = map(study, COUNTS)
    print(f"| | {COUNTS[0]} samples | {COUNTS[1]} samples | ratio |\n|---|---|---|---|")
    for name in few:
        print(f"| {name} | {few[name]:,.0f} | {many[name]:,.0f} | {many[name] / few[name]:.2f} |")
