"""Prints what a study will take."""

from pathlib import Path

from tabulate import tabulate

from visual_depth.study.bundle import load_config
from visual_depth.study.estimate import TEXT_TOKENS, USUAL_IMAGE_TOKENS, Estimate, estimates
from visual_depth.study.preflight import check_config
from visual_depth.study.study import Study

HEADERS = ("stage", "model", "model jobs", "generations", "disk GB", "device GB")


def main(config: Path | None) -> None:
    study = Study(load_config(config))
    check_config(study)
    lines = list(estimates(study))
    lines.append(("total", "", sum((estimate for _, _, estimate in lines), Estimate())))
    rows = [(stage, model, *vars(estimate).values()) for stage, model, estimate in lines]
    print(tabulate(rows, HEADERS, floatfmt=",.2f", intfmt=",", disable_numparse=[1]))
    print(
        f"\nSizes are estimates, for prompts of {TEXT_TOKENS} text tokens and one image of the model's "
        f"`image_tokens` ({USUAL_IMAGE_TOKENS} if not stated).\nDevice memory is the least that a job needs on "
        "GPUs; sweeps use what else is free."
    )
    for notice in study.notices():
        print(notice)
