"""Each rule's time and a worker's memory, on a study and on ten times its samples: `python -m benchmarks.scaling`.

The model is tiny and random, so that what grows is our own work and not the model's, which hides it.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.instruments import usage_by_rule
from tiny_models import save_tiny_model

COUNTS = (8, 80)


def study(model: Path, samples: int) -> pl.DataFrame:
    dataset = {"name": "shapes", "format": "demo", "task": "choice", "limit": samples, "train_limit": samples}
    config = {"models": [{"name": "tiny", "source": str(model)}], "datasets": [dataset | {"max_new_tokens": 8}]}
    with TemporaryDirectory() as folder:
        Path(folder, "study.yaml").write_text(json.dumps(config | {"recovery": {"cuts": [2]}}))
        command = [Path(sys.executable).with_name("visual-depth"), "run", "--config", "study.yaml"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return usage_by_rule(Path(folder, "results")).drop("cpu_seconds")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        tiny = save_tiny_model("llava", Path(scratch), 0)
        few, many = (study(tiny, count) for count in COUNTS)
    print(f"{COUNTS[0]} and {COUNTS[1]} samples\n\n| rule | seconds | ratio |\n|---|---|---|")
    for rule, seconds, more in few.join(many, on="rule").sort("rule")["rule", "seconds", "seconds_right"].iter_rows():
        print(f"| `{rule}` | {seconds:.1f}, {more:.1f} | {more / seconds:.1f} |")
    print(f"\nA worker's peak memory: {few['megabytes'].max():,} and {many['megabytes'].max():,} MB")
