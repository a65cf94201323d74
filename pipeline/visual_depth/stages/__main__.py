"""What each rule runs: `python -m visual_depth.stages`, with the words of `Job.arguments`."""

import argparse
import gc
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path

from visual_depth.errors import InputError
from visual_depth.stages import interruption
from visual_depth.stages.progress import terminal_handler
from visual_depth.workflow import gpus


def main() -> int:
    interruption.listen()
    gc.set_threshold(100_000)  # At the default, collections during torch's imports take seconds.
    arguments = _arguments()
    logger = _logger(arguments.log)
    # Snakemake tells OpenMP the job's threads; the libraries with pools of their own must be told too.
    for pool in ("POLARS_MAX_THREADS", "RAYON_NUM_THREADS"):
        os.environ.setdefault(pool, os.environ.get("OMP_NUM_THREADS", "1"))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors on huge pages: far fewer page faults.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if arguments.rule == "model" else "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    gpus.claim(arguments.gpus)  # Before torch is imported.

    try:
        _run(arguments)
    except (InputError, OSError) as error:
        logger.error("error: %s\n  while making %s", error, arguments.root / arguments.output[0][1])
        return 1
    except Exception:
        logger.exception("unexpected error while making %s", arguments.root / arguments.output[0][1])
        return 1
    return 0


def _run(arguments: argparse.Namespace) -> None:
    from visual_depth.spec.invocation import Invocation
    from visual_depth.spec.jobs import SETTINGS_OF
    from visual_depth.stages import dispatch
    from visual_depth.store.job import Job

    rule, inputs, outputs = arguments.rule, {name: paths for name, *paths in arguments.input}, dict(arguments.output)
    settings = SETTINGS_OF[rule].model_validate_json(arguments.settings)
    job = Job(rule, settings, arguments.root, inputs, outputs, arguments.budget_mb, arguments.source)
    if arguments.invocation:
        job = replace(job, invocation=Invocation.model_validate_json(arguments.invocation))
    dispatch.run(job)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("rule")
    parser.add_argument("--settings", required=True)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--input", action="append", nargs="+", default=[])
    parser.add_argument("--output", action="append", nargs=2, required=True)
    parser.add_argument("--source")
    parser.add_argument("--invocation")
    parser.add_argument("--budget-mb", type=int, default=0)
    parser.add_argument("--gpus", type=int, default=0)
    return parser.parse_args()


def _logger(path: Path) -> logging.Logger:
    """Our messages go to the terminal and the log; other libraries' warnings go only to the log."""
    logging.basicConfig(filename=path, encoding="utf-8", format="%(asctime)s %(message)s")
    logging.captureWarnings(True)
    logger = logging.getLogger("visual_depth")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(terminal_handler())
    return logger


if __name__ == "__main__":
    status = main()
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)  # Unloading torch takes seconds, and every file is already closed.
