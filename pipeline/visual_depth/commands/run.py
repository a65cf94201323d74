"""Hands a study to Snakemake."""

import os
import shlex
import sys
from pathlib import Path

from visual_depth.config.files import BUNDLE, load_config
from visual_depth.files import atomic, digest_of
from visual_depth.spec.invocation import COMMAND_VARIABLE


def main(config: Path | None, profile: str | None, for_snakemake: list[str]) -> None:
    # Cluster jobs read the config again when they start. They get a copy, which later edits cannot change.
    settled = load_config(config).model_dump_json(indent=2)
    copy = Path(".snakemake", "configs", f"{digest_of(settled)}.json")
    with atomic(copy) as draft:
        draft.write_text(settled, encoding="utf-8")

    if profile == "slurm" and not Path("slurm", "config.yaml").exists():
        profile = str(BUNDLE / "slurm")
    command = [sys.executable, "-m", "snakemake", *for_snakemake, "--snakefile", str(BUNDLE / "Snakefile")]
    command += ["--workflow-profile", str(BUNDLE / "profiles" / "default"), "--configfile", str(copy)]
    os.environ[COMMAND_VARIABLE] = shlex.join(["visual-depth", *sys.argv[1:]])
    os.execv(sys.executable, command + (["--profile", profile] if profile else []))
