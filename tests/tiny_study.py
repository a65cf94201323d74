"""A study of a tiny model on a table of questions, run through the real command in a folder of its own."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import yaml
from polars.testing import assert_frame_equal

from tiny_models import picture

COMMAND = [str(Path(sys.executable).with_name("visual-depth"))]
QUESTIONS = {"name": "questions", "format": "table", "source": "questions.csv", "max_new_tokens": 5}
# Sharded, with training, and with no stage that needs the sentence embedder.
SHORT = {
    "shard_size": 3,
    "datasets": [QUESTIONS | {"stages": ["truncation", "recovery"]}],
    "recovery": {"cuts": [2], "rank": 2, "batch_size": 1, "epochs": 60},
}
SHORT_TARGETS = ("fig_truncation", "fig_recovery")


class TinyStudy:
    def __init__(self, folder, model, **config):
        self.folder, self.results = folder, folder / "results"
        shutil.copytree(model, folder / "tiny")
        for index in range(7):
            picture(index).save(folder / f"{index}.png")
        rows = [
            f"{index}.png,What is number {index}?,00{index},{'train' if index > 3 else 'test'}" for index in range(7)
        ]
        (folder / "questions.csv").write_text("\n".join(["image,question,answer,split", *rows]))
        self.config = {"models": [{"name": "tiny", "source": "./tiny"}], "datasets": [QUESTIONS], **config}

    def start(self, *arguments, env=None, **changes):
        (self.folder / "my.yaml").write_text(yaml.safe_dump(self.config | changes))
        command = [*COMMAND, "run", "--config", "my.yaml", *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        # As in a terminal. A shell that runs the tests in the background would have Ctrl-C ignored.
        output["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, cwd=self.folder, env=env, start_new_session=True, **output)

    def run(self, *arguments, status=0, **changes):
        process = self.start(*arguments, **changes)
        output = process.communicate(timeout=900)[0]
        assert process.returncode == status, output
        return output

    def would_run(self, *targets, **changes):
        """The number of jobs of each rule in a dry run."""
        counts = re.findall(r"^(\w+) +(\d+)$", self.run(*targets, "--dry-run", **changes), re.MULTILINE)
        return {rule: int(count) for rule, count in counts if rule not in ("total", "all")}

    def table(self, name):
        return pl.read_parquet(self.results / "tables" / f"{name}.parquet")

    def assert_same_results(self, other):
        for name in ("truncation", "truncation_samples", "recovery", "recovery_samples"):
            assert_frame_equal(self.table(name), other.table(name), abs_tol=1e-4, rel_tol=1e-3)
