"""Prints what a study will take."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tabulate import tabulate

from visual_depth.config.files import load_config
from visual_depth.experiments.older_shards import take_in
from visual_depth.study.estimate import TEXT_TOKENS, USUAL_IMAGE_TOKENS
from visual_depth.study.expected_time import expected_time
from visual_depth.study.jobs import Jobs
from visual_depth.study.plan import Work, by_line, model_jobs
from visual_depth.study.stock import Foresight
from visual_depth.study.study import Study
from visual_depth.study.too_few import too_few_samples
from visual_depth.workflow.preflight import check_config

HEADERS = ("stage", "model", "model jobs", "generations", "stored", "new", "disk GB", "device GB")


def main(config: Path | None, no_timing: bool = False) -> None:
    study = Study(load_config(config))
    check_config(study)
    jobs = Jobs(study)
    take_in(jobs.root)
    with TemporaryDirectory() as scratch:
        foresight = Foresight(jobs, Path(scratch))
        planned = model_jobs(foresight)
        _print_work(by_line(study, planned))
        print(*study.notices(), *too_few_samples(study), sep="\n", flush=True)
        for line in () if no_timing else expected_time(planned, foresight):
            print(line, flush=True)


def _print_work(lines: list[tuple[str, str, Work]]) -> None:
    total = sum((work for _, _, work in lines), Work())
    rows = [(stage, model, *vars(work).values()) for stage, model, work in [*lines, ("total", "", total)]]
    print(tabulate(rows, HEADERS, floatfmt=",.2f", intfmt=",", disable_numparse=[1]))
    print(f"\n{total.stored:,} stored, {total.new:,} new. What several stages ask for, such as base, is computed once.")
    print(
        f"Sizes are estimates, for prompts of {TEXT_TOKENS} text tokens and one image of the model's "
        f"`image_tokens` ({USUAL_IMAGE_TOKENS} if not stated).\nDevice memory is the least that a job needs on "
        "GPUs; sweeps use what else is free."
    )
