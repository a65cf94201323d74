"""What each rule runs: `python -m visual_depth.stages RULE --settings JSON --input ... --output ...`."""

import argparse
import gc
import json
import logging
import os
import sys
from importlib import import_module
from pathlib import Path

from visual_depth import gpus
from visual_depth.errors import InputError
from visual_depth.stages import interruption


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

    from visual_depth.stages.job import Job
    from visual_depth.store.atomic import remove_drafts

    job = Job(
        arguments.rule,
        arguments.settings,
        arguments.root,
        arguments.input,
        arguments.output,
        arguments.budget_mb,
    )
    try:
        for output in job.outputs:
            remove_drafts(output)
        job.footers  # noqa: B018 - verifies the inputs before any work is done
        import_module(f"visual_depth.stages.{job.rule}").run(job)
    except (InputError, OSError) as error:
        logger.error("error: %s\n  while making %s", error, job.outputs[0])
        return 1
    except Exception:
        logger.exception("unexpected error while making %s", job.outputs[0])
        return 1
    return 0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("rule")
    parser.add_argument("--settings", type=json.loads, required=True)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--input", type=Path, nargs="*", default=[])
    parser.add_argument("--output", type=Path, nargs="+", required=True)
    parser.add_argument("--budget-mb", type=int, default=0)
    parser.add_argument("--gpus", type=int, default=0)
    return parser.parse_args()


def _logger(path: Path) -> logging.Logger:
    """Our messages go to the terminal and the log; other libraries' warnings go only to the log."""
    logging.basicConfig(filename=path, encoding="utf-8", format="%(asctime)s %(message)s")
    logging.captureWarnings(True)
    logger = logging.getLogger("visual_depth")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    return logger


if __name__ == "__main__":
    status = main()
    logging.shutdown()
    sys.stdout.flush()
    os._exit(status)  # Unloading torch takes seconds, and every file is already closed.
