"""Puts the stored rows of answers into words, for the terminal, the report and an export's card."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from visual_depth.core.verdict import Outcome
from visual_depth.core.wording import HEADLINES, listed, time_saved
from visual_depth.names import ANY_ENGINE, BASE, FIELD, INTERPOLATED, PROSE_METRICS
from visual_depth.store.parquet import Row

# These score a reply as right or wrong.
RIGHT_OR_WRONG = ("exact_match", "answer_match", "relaxed_accuracy", "choice_match", "yes_no_accuracy")


def subsets_falling_short(rows: Sequence[Row]) -> str:
    """Returns the sentence that names these rows of `tables/subsets.parquet`, the worst first, or "" for none."""
    parts = [
        f"{subset_in_words(row['subset'])}, where it keeps {row['retained']:.0%} on {row['n']:,} samples"
        for row in sorted(rows, key=lambda row: row["retained"])
    ]
    return f"It falls under the bar in {listed(parts, '; ')}." if parts else ""


def subset_in_words(name: str) -> str:
    return f"the field '{name.removeprefix(FIELD)}'" if name.startswith(FIELD) else f"the subset '{name}'"


def under_load(base: Row, own: Row) -> str:
    """Returns the sentence that compares two rows of costs under load, or "" if they were not timed so."""
    if not own.get("in_flight"):
        return ""
    rate, median, p95 = ([row[key] for row in (base, own)] for key in ("replies_per_second", "median_ms", "p95_ms"))
    return (
        f"With {own['in_flight']} requests in flight, the replies a second go from {rate[0]:.3g} to {rate[1]:.3g}, the "
        f"median from {_from_to(*median)} and the 95th percentile from {_from_to(*p95)}."
    )


def _from_to(first_ms: float, second_ms: float) -> str:
    unit, scale = ("s", 1000) if first_ms >= 1000 else ("ms", 1)
    return f"{first_ms / scale:.1f} {unit} to {second_ms / scale:.1f} {unit}"


def all_savings(row: Row) -> str:
    """Returns the predicate that says all that a stored answer's setting saves."""
    others = {"flops_saved": "FLOPs", "tokens_saved": "prompt's tokens", "money_saved": "money"}
    parts = [f"{row[key]:.0%} of the {name}" for key, name in others.items() if row.get(key) is not None]
    if row["latency_saved"] is None:
        return f"saves {' and '.join(parts)} (its time was not measured)"
    return " and ".join([time_saved(row), *parts])


@dataclass(frozen=True)
class StoredAnswer:
    """One model's and dataset's rows of `tables/best_setting.parquet`, as they are told to a user."""

    rows: Sequence[Row]

    @classmethod
    def all_in(cls, table: pl.DataFrame) -> list["StoredAnswer"]:
        return [cls(rows.to_dicts()) for rows in table.partition_by("model", "dataset", maintain_order=True)]

    @property
    def lead(self) -> Row:
        """The row that is recommended, or else the one that tells the most."""
        order = list(Outcome)
        return max(self.rows, key=lambda row: (row["recommended"], bool(row["setting"]), order.index(outcome_of(row))))

    @property
    def about_base(self) -> str:
        """The sentence that gives base's own score, and the data that the answer covers."""
        row = self.lead
        if row.get("base_score") is None:
            return ""
        share = f"{row['images']:,} of " * (row["images"] < row["total_images"])
        data = f"{share}the {row['total_images']:,} images" + f" of {row['source']}" * bool(row["source"])
        score, metric = row["base_score"], row["metric"]
        if row["against"] == BASE:
            return (
                f"Base has no score, for lack of truths. Settings are compared with its replies to {data}, by {metric}."
            )
        if metric in RIGHT_OR_WRONG:
            return f"Base is right {score:.0%} of the time on {data}, by {metric}."
        return f"Base scores {score:.3f} on {data}, by {metric}."

    @property
    def headline(self) -> str:
        row = self.lead
        if not row["recommended"]:
            return HEADLINES.get(outcome_of(row), HEADLINES[Outcome.UNDECIDED])
        if row["flops_saved"] is None:  # It runs where base does.
            return f"Use {row['setting']}."
        where = "plain transformers" if row["runs_in"] == ANY_ENGINE else "visual-depth's runtime"
        return f"Use {row['setting']}, which runs in {where}."

    @property
    def details(self) -> list[str]:
        """The sentences that follow the headline."""
        lead = self.lead
        weak = [lead["weak_subsets"]] if lead.get("weak_subsets") else []
        if not lead["recommended"]:
            return [explanation_of(lead), *weak, *base_to_setting(lead)]
        others = [row for row in self.rows if row is not lead and row["confirmed"] and row["runs_in"] == ANY_ENGINE]
        in_any_engine = [f"In plain transformers, use {row['setting']}: it {_result(row)}." for row in others]
        return [*weak, f"It {_result(lead)}.", *base_to_setting(lead), explanation_of(lead), *in_any_engine]

    @property
    def others(self) -> list[str]:
        """The sentences that say why each other setting lost."""
        return list(self.lead.get("others") or ())


def outcome_of(row: Row) -> Outcome:
    """Returns a stored row's outcome. That of a row from before the column follows from whether it is confirmed."""
    return Outcome(row.get("outcome") or (Outcome.CONFIRMED if row["confirmed"] else Outcome.UNDECIDED))


def explanation_of(row: Row) -> str:
    """Returns a stored row's explanation, or its whole note if it is from before that column."""
    return row.get("explanation") or row["note"]


def base_to_setting(row: Row) -> Iterator[str]:
    """Yields the sentence that gives base's score and time beside the setting's, if the row names one."""
    if row.get("quality") is None:
        return
    spec = ".3f" if row["metric"] in PROSE_METRICS else ".0%"
    name = row["metric"].replace("_", " ") + " with base" * (row["against"] == BASE)
    changes = [f"{name} {row['base_quality']:{spec}} to {row['quality']:{spec}}"]
    if row["latency_ms"] and not row.get("load"):
        changes.append(f"{_from_to(row['base_latency_ms'], row['latency_ms'])} a reply")
    if row.get("cost_of_1000") is not None:
        changes.append(f"{row['base_cost_of_1000']:.3g} to {row['cost_of_1000']:.3g} for 1,000 requests")
    yield f"From base to {row['setting']}: {', '.join(changes)}."
    yield from filter(None, [row.get("load")])


def _result(row: Row) -> str:
    return f"{all_savings(row)}, and keeps {row['retained']:.1%} of base's quality"


def cut_for_all_tasks(row: Row, layers: int) -> tuple[str, str]:
    """Returns the headline and the details of a stored row of `tables/recommendation.parquet` for all tasks."""
    lead = "With adapters" if row["adapted"] else "For all tasks"
    if outcome_of(row) is Outcome.WITHHELD:  # A run ends with the headline alone, so that names the failed check.
        return f"{lead}, no cut is confirmed. {row['note']}", ""
    if row["cut"] == layers:
        return f"{lead}, no cut is confirmed.", row["note"]
    unless = "" if row["confirmed"] else "no cut is confirmed. The best estimate is to "
    latency = "latency" + " (interpolated)" * (row.get("latency_source") == INTERPOLATED)
    names, sentences = {"flops_saved": "FLOPs", "latency_saved_low": latency, "cache_saved": "key/value cache"}, []
    if row["retained"] is not None:
        sentences.append(f"On the hardest task that keeps {row['retained']:.1%} of base's quality.")
    if saved := [f"{row[key]:.0%} of the {name}" for key, name in names.items() if (row[key] or 0) > 0]:
        sentences.append(f"It saves at least {', '.join(saved)}.")
    sentences.append(row["note"])
    if row["n_needed"]:
        sentences.append(f"About {row['n_needed']:,} samples in all would confirm it.")
    return f"{lead}, {unless}drop the image tokens after layer {row['cut']} of {layers}.", " ".join(sentences)
