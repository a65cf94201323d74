"""What a run prints when it ends: its answer, where the results are, and the next command."""

import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

import polars as pl

from visual_depth.report import advice, best
from visual_depth.study import layout
from visual_depth.study.layout import table_path


def closing_lines(root: Path, current: Collection[str]) -> list[str]:
    """`current` holds the files under `root` that this run made or found up to date. Others may be stale."""
    lines, steps = [], []
    if (table := table_path("best_setting")) in current:
        answers = best.answers(pl.read_parquet(root / table, glob=False))
        for answer in answers:
            lines += [f"{answer.lead['model']} on {answer.lead['dataset']}: {answer.headline}"]
            lines += [f"  {sentence}" for sentence in answer.sentences]
        steps = list(_after_best_setting(root, answers))
    elif (table := table_path("recommendation")) in current:
        recommendation = pl.read_parquet(root / table, glob=False)
        cards = [root / layout.path(layout.MODEL, model=model) for model in recommendation["model"].unique()]
        layers = dict(pl.read_parquet(card, glob=False)["model", "layers"].row(0) for card in cards)
        for each in advice.advise(recommendation, layers):
            lines += [f"{each.model}: {verdict.headline}" for verdict in each.verdicts]
        steps = [
            "visual-depth init my.yaml --model MODEL --data PATH   # find the best saving on your data, by any method"
        ]
    lines += [f"{name}: {root / path}" for name, path in _shown(current)]
    return lines + [f"Next: {step}" for step in steps]


def _shown(current: Collection[str]) -> Iterator[tuple[str, str]]:
    if any(path.startswith("figures/") for path in current):
        yield "Figures", "figures"
    if layout.REPORT["page"] in current:
        yield "Report", layout.REPORT["page"]


def _after_best_setting(root: Path, answers: list[best.Answer]) -> Iterator[str]:
    leads = [answer.lead for answer in answers]
    several = [key for key in ("model", "dataset") if len({row[key] for row in leads}) > 1]
    for row in leads:
        if row["recommended"]:
            folder = "-".join(["best", *(row[key] for key in several)])
            options = [f"--{key}={row[key]}" for key in several]
            yield shlex.join(["visual-depth", "export", str(root), folder, "--best", *options])
        elif row["n_needed"]:
            yield (
                f"give {row['dataset']} a `limit` of {row['n_needed']}, count that size in `recommendation.looks`, "
                "and run again"
            )
    if not any(row["recommended"] or row["n_needed"] for row in leads):
        command = shlex.join(["visual-depth", "table", str(root), "methods", "--long"])
        yield f"{command}   # what each setting keeps and saves"
