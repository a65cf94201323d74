"""Before a study runs: `plan` prints what it will take, and `prefetch` downloads what its jobs will ask the Hub for."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tabulate import tabulate

from visual_depth.config.files import load_config
from visual_depth.data import sources
from visual_depth.families.checkpoint import fetch
from visual_depth.paper.stages import notices
from visual_depth.study.study import Study
from visual_depth.workflow.expected_time import expected_time
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.migrate import migrate
from visual_depth.workflow.preflight import check_config
from visual_depth.workflow.work import TEXT_TOKENS, USUAL_IMAGE_TOKENS, Work, WorkLeft

HEADERS = ("stage", "model", "model jobs", "generations", "stored", "new", "disk GB", "device GB")


def plan(config: Path | None, no_timing: bool = False) -> None:
    study = Study(load_config(config))
    check_config(study)
    jobs = Jobs(study)
    migrate(jobs.root)
    with TemporaryDirectory() as scratch:
        left = WorkLeft(jobs, Path(scratch))
        _print_work(left.by_stage_and_model())
        print(*notices(study), sep="\n", flush=True)
        for line in () if no_timing else expected_time(left):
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


def prefetch(config: Path | None) -> None:
    study = Study(load_config(config))
    check_config(study)
    for model in study.models.values():
        model.check_against_checkpoint()
    for name, model in study.models.items():
        print(f"model {name}: {fetch(model.entry.source, model.entry.revision)}")
    print(f"embedder: {fetch(study.config.scoring.embedder, None)}")
    for name, dataset in study.datasets.items():
        sources.prefetch(dataset.entry)
        print(f"dataset {name}: ready")
    print("Jobs can now run with HF_HUB_OFFLINE=1.")
