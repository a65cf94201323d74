"""The best setting for each model and dataset, in plain words."""

from dataclasses import dataclass

import polars as pl

from visual_depth.core.decide import leading
from visual_depth.names import ANY_ENGINE
from visual_depth.store.parquet import Row


@dataclass(frozen=True)
class Answer:
    lead: Row
    """The recommended row, or else the best estimate."""
    rows: list[Row]

    @property
    def headline(self) -> str:
        row = self.lead
        if not row["recommended"]:
            return "Change nothing yet." if row["setting"] else "Change nothing."
        where = "any engine" if row["runs_in"] == ANY_ENGINE else "visual-depth's runtime"
        return f"Use {row['setting']}, which runs in {where}."

    @property
    def sentences(self) -> list[str]:
        """What follows the headline."""
        lead = self.lead
        if not lead["recommended"]:
            return [lead["note"].removeprefix(self.headline).strip()]
        others = [row for row in self.rows if row is not lead and row["confirmed"] and row["runs_in"] == ANY_ENGINE]
        in_any_engine = [f"In any engine, use {row['setting']}: it {_outcome(row)}." for row in others]
        return [f"It {_outcome(lead)}.", lead["note"], *in_any_engine]


def answers(best_setting: pl.DataFrame) -> list[Answer]:
    by_pair = (rows.to_dicts() for rows in best_setting.partition_by("model", "dataset", maintain_order=True))
    return [Answer(leading(rows), rows) for rows in by_pair]


def _outcome(row: Row) -> str:
    return (
        f"saves {row['latency_saved']:.0%} of the time and {row['flops_saved']:.0%} of the FLOPs, "
        f"and keeps {row['retained']:.1%} of base's quality"
    )
