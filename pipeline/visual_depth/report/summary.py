"""The one answer for each model and dataset, whichever stage found it."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from visual_depth.core.latency import LEAST_LATENCY_SAVED
from visual_depth.core.stored_answer import StoredAnswer, all_savings, base_to_setting, explanation_of, outcome_of
from visual_depth.core.verdict import Outcome
from visual_depth.methods.words import in_words
from visual_depth.names import ANY_ENGINE, BASE
from visual_depth.store.parquet import Row

ESTIMATE = "The best estimate, {}, is not confirmed."
WHY_NONE = {
    Outcome.KEEP_BASE: "No setting both saves enough and keeps enough.",
    Outcome.WITHHELD: "A check failed, so the scores say nothing.",
}


@dataclass(frozen=True)
class Entry:
    """One model's and dataset's answer, as the summary shows it."""

    model: str
    dataset: str
    status: str
    """Its badge: `confirmed`, or where there is no setting to use, `unconfirmed` or `unchanged`."""
    headline: str
    """The setting to use, or else why there is none."""
    setting: str | None = None
    facts: dict[str, str] = field(default_factory=dict)
    command: str | None = None
    others: Sequence[str] = ()
    weak_subsets: str | None = None


@dataclass(frozen=True)
class Summary:
    best_setting: pl.DataFrame
    costs: pl.DataFrame
    recommendation: pl.DataFrame
    layers: dict[str, int]
    retain: float
    confidence: float
    results: str
    """The folder, as a command names it."""

    def outcomes(self, pairs: Sequence[tuple[str, str]]) -> Iterator[Entry]:
        """Yields each pair's answer. A cut from the paper's stages is it only if no comparison has a better one."""
        answers = {(each.lead["model"], each.lead["dataset"]): each for each in StoredAnswer.all_in(self.best_setting)}
        for model, dataset in pairs:
            cuts = self.recommendation.filter(model=model, dataset=dataset)
            cuts = cuts.sort(~pl.col("confirmed"), pl.when("confirmed").then("cut"), "adapted")
            found = [self._of_methods(answers[model, dataset])] if (model, dataset) in answers else []
            found += map(self._of_cuts, cuts.head(1).to_dicts())
            untried = Entry(model, dataset, "unchanged", "No saving was tried.")
            yield max(found, key=lambda each: each.status == "confirmed", default=untried)

    def _of_methods(self, answer: StoredAnswer) -> Entry:
        row = answer.lead
        pair, label = (row["model"], row["dataset"]), row["setting"]
        others = [self._in_short(each) for each in answer.rows if each is not row and each["setting"]] + answer.others
        note, of_base = explanation_of(row), {"Base": answer.about_base} if answer.about_base else {}
        if not label:
            status = "unchanged" if outcome_of(row) is Outcome.KEEP_BASE else "unconfirmed"
            why = WHY_NONE.get(outcome_of(row), "The evidence is too little to tell.")
            return Entry(*pair, status, why, facts=of_base | {"Why": note}, others=others)
        entry = self.costs.filter(model=pair[0], dataset=pair[1], setting=label)["entry"]
        meaning = " ".join(in_words(json.loads(each)) for each in entry)
        facts, weak = of_base | self._facts(row, meaning, row["recommended"], note), row["weak_subsets"]
        if row["recommended"]:
            headline = f"{answer.headline} {_in_brief(row)}"
            return Entry(*pair, "confirmed", headline, label, facts, self._export(row, "--best"), others, weak)
        return Entry(*pair, "unconfirmed", ESTIMATE.format(label), label, facts, None, others, weak)

    def _of_cuts(self, row: Row) -> Entry:
        pair, cut = (row["model"], row["dataset"]), row["cut"]
        if cut == self.layers[row["model"]]:
            return Entry(*pair, "unconfirmed", "No cut is confirmed.", facts={"Why": explanation_of(row)})
        label = f"Cut({cut})" + "+adapter" * row["adapted"]
        meaning = in_words({"use": "Cut", "layer": cut}) + " An adapter makes up for that." * row["adapted"]
        status, headline, command = "unconfirmed", ESTIMATE.format(label), None
        if row["confirmed"] and (row["latency_saved_low"] or 0) >= LEAST_LATENCY_SAVED:
            status, headline = "confirmed", f"Use {label}, which runs in visual-depth's runtime. {_in_brief(row)}"
            command = self._export(row, "--cut", str(cut), *["--no-adapter"] * (not row["adapted"]))
        elif row["confirmed"]:
            status, headline = "unchanged", f"{label} keeps the quality, but is not shown to be faster."
        facts = self._facts(row, meaning, row["confirmed"], explanation_of(row))
        return Entry(*pair, status, headline, label, facts, command, (), row["weak_subsets"])

    def _facts(self, row: Row, meaning: str, is_confirmed: bool, note: str) -> dict[str, str]:
        against = "the truth" if row["against"] == "truth" else f"{BASE}'s own replies"
        kept = (
            ""
            if row["retained"] is None
            else f"It kept {row['retained']:.1%} of base's quality on {row['n']:,} samples"
        )
        bar = f"at least {100 * self.retain:g}% of base's quality"
        target = f"It keeps {bar}, with {100 * self.confidence:g}% confidence."
        measured = [f"{kept}, by {row['metric'].replace('_', ' ')} against {against}."] * bool(kept)
        is_costed = any(row.get(key) is not None for key in ("flops_saved", "tokens_saved", "latency_saved"))
        facts = {
            "What it does": meaning,
            "What it saves": f"It {all_savings(row)}." if is_costed else "",
            "What is guaranteed": target if is_confirmed else f"Nothing yet. It is not shown to keep {bar}.",
            "The evidence": " ".join([*measured, *base_to_setting(row), note]),
        }
        return {name: text for name, text in facts.items() if text}

    def _in_short(self, row: Row) -> str:
        place = "with nothing of ours" if row["runs_in"] == ANY_ENGINE else "in visual-depth's runtime"
        return f"The best that runs {place} is {row['setting']}, which {all_savings(row)}. {row['note']}"

    def _export(self, row: Row, *which: str) -> str:
        pair = [f"--{key}={row[key]}" for key in ("model", "dataset")]
        folder = "-".join(["best", *[row["model"]] * (len(self.layers) > 1), row["dataset"]])
        return f"visual-depth export {self.results} {shlex.join([folder, *which, *pair])}"


def _in_brief(row: Row) -> str:
    shares = {"latency_saved": "time", "tokens_saved": "tokens", "flops_saved": "FLOPs"}
    key = next(key for key in shares if row.get(key) is not None)
    return f"It saves {row[key]:.0%} of the {shares[key]}, and keeps {row['retained']:.0%} of the quality."
