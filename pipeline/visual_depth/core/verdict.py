"""Which of the confirmed settings is the one to use, and the answer in words."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from visual_depth.core.decide import Assessed, Candidate, Decision, candidates_of, pick
from visual_depth.core.latency import LEAST_LATENCY_SAVED
from visual_depth.core.price import work_saved
from visual_depth.core.race import FEWEST_IN_A_ROUND, FEWEST_TO_REJECT, fewest_to_win
from visual_depth.core.score import Quality
from visual_depth.names import ANY_ENGINE, BASE, OUR_RUNTIME, Minimise
from visual_depth.stats.noninferiority import FEWEST_TO_FORECAST, QualityTarget, Totals, fewest_images
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED

UNTIMED = "other work kept the machine too busy to time anything; run again when it is idle"
NO_CHANGE, NO_ANSWER, TOO_FEW = "Change nothing.", "No answer.", "Too little evidence to tell."
SPENT = {"latency": "time", "flops": "time", "tokens": "prompt tokens", "money": "money"}
NONE_TRIED = "was tried."
NO_SETTING = {ANY_ENGINE: "No setting for any engine", OUR_RUNTIME: "No setting for visual-depth's runtime"}
UNCONFIRMED = {"confirmed": False, "recommended": False, "n_needed": None}


class Verdict(NamedTuple):
    answers: list[Row]
    """The best setting for any engine, and for our runtime. At most one is `recommended`."""
    assessed: list[Assessed]

    @property
    def by_label(self) -> dict[str, Assessed]:
        return {each.candidate.label: each for each in self.assessed}


def decide(
    quality: Quality,
    candidates: Sequence[Candidate],
    totals: Mapping[str, Totals],
    base: Row,
    doubts: Sequence[str],
    target: QualityTarget,
    minimise: Minimise,
    seed: int,
) -> Verdict:
    """For one model and dataset. `base` is its price."""
    most, assessed = max(totals.values(), key=lambda each: each.images), []
    if most.base.any():
        decision = Decision([replace(each, minimise=minimise) for each in candidates], totals, target, seed, doubts)
        assessed = decision.assessed
    if assessed and not doubts:
        answers = best_settings(decision)
    else:
        note = withheld(doubts if assessed else [no_quality(quality), *doubts], most)
        answers = [_no_setting(note) | {"runs_in": place, "retained": None, "low": None} for place in NO_SETTING]
    remarks = measured_against(quality)
    if not doubts and base["vision_ms"] and not any(row["recommended"] for row in answers):
        remarks += _where_the_time_goes(base)
    ignored = [each.label for each in candidates if each.ignored]
    others = [_no_effect(ignored, min(totals[label].images for label in ignored), base)] if ignored else []
    others += [] if doubts else _others(assessed, leading(answers)["setting"], target)
    if base["flops_saved"] is None:  # Not even base's row may claim to know them.
        answers = [row | {"flops_saved": None, "tokens_saved": row.get("tokens_saved", 0.0)} for row in answers]
    shared = {"metric": quality.metric, "against": quality.against, "n": most.samples, "others": others}
    shared |= {"base_latency_ms": base["latency_ms"], "retain": target.retain}
    return Verdict([shared | row | {"note": row["note"] + remarks} for row in answers], assessed)


def decide_on_grid(
    quality: Quality, prices: Sequence[Row], doubts: Sequence[str], target: QualityTarget, minimise: Minimise, seed: int
) -> Verdict:
    """Where every setting has answered every sample. `prices` are the rows of `price`."""
    (base,), totals = (row for row in prices if row["setting"] == BASE), quality.totals()
    candidates = candidates_of([row for row in prices if row["setting"] in totals])
    doubts = [*doubts, *[UNTIMED] * (base["latency_ms"] is None)]
    return decide(quality, candidates, totals, base, doubts, target, minimise, seed)


def _others(assessed: Sequence[Assessed], named: str | None, target: QualityTarget) -> Iterator[str]:
    """Why each of the other settings is not the answer. Those that wait share a line, as do the idle."""
    others = [each for each in assessed if each.candidate.label != named and not each.candidate.ignored]
    idle = [each for each in others if not _may_be_faster(each)]
    waiting = []
    for each in sorted(others, key=lambda each: -each.candidate.latency_saved):
        if (
            _may_be_faster(each)
            and (trial := each.candidate.trial)
            and trial.state == "racing"
            and trial.n < FEWEST_IN_A_ROUND
        ):
            waiting.append(each.candidate.label)
        elif _may_be_faster(each):
            own, kept = each.candidate, "nothing to compare" if math.isnan(each.retained) else f"{each.retained:.0%}"
            outcome = "is confirmed too" if each.confirmed else "is not confirmed"
            if not each.confirmed and own.trial and own.trial.state == "dropped":
                outcome = "fell short" if each.retained < target.retain else "saves too little to go on"
            yield f"{own.label} {outcome}: it {saving(vars(own))}, and kept {kept} on {each.totals.images:,} images."
    if waiting:
        yield f"These were only priced, and wait their turn: {', '.join(waiting)}."
    if idle:
        labels = ", ".join(each.candidate.label for each in sorted(idle, key=lambda each: each.candidate.label))
        yield f"Under {LEAST_LATENCY_SAVED:.0%} of the {SPENT[idle[0].candidate.minimise]} is saved by {labels}."


def _no_effect(labels: Sequence[str], images: int, base: Row) -> str:
    return (
        f"{', '.join(labels)} had no effect: on {images:,} images or more, the prompts had just as many tokens as "
        f"base's, about {base['prompt_tokens']:,.0f}. The setting was ignored or undone, or the images are that small "
        "already."
    )


def _enough(decision: Decision) -> str:
    return f"saves at least {LEAST_LATENCY_SAVED:.0%} of the {SPENT[decision.minimise]}"


def _may_be_faster(assessed: Assessed) -> bool:
    own = assessed.candidate
    return own.gain[1] >= LEAST_LATENCY_SAVED and not (own.trial and own.trial.state == "no effect")


def too_few(decision: Decision) -> str:
    """Opens a note where the samples settle nothing."""
    totals, fewest = decision.totals, _fewest(decision) or 0
    least = f" Even with no reply changed, a confirmation takes {fewest:,} images." * (totals.images < fewest)
    return f"{TOO_FEW} There are {totals.samples:,} samples.{least}"


def outlook(decision: Decision, assessed: Assessed) -> tuple[int | None, str]:
    """How many samples would confirm it, and that as a clause."""
    totals, fewest = assessed.totals, _fewest(decision) or 0
    if needed := decision.samples_needed(assessed):
        return needed, f"about {needed - totals.samples:,} more samples, {needed:,} in all, would probably confirm it"
    if totals.images < fewest:
        return None, f"even with no reply changed, it needs {fewest:,} images or more"
    if totals.images < FEWEST_TO_FORECAST:
        return None, f"it takes {FEWEST_TO_FORECAST} images to tell how many would confirm it"
    return None, "it is too near the bar to tell how many samples would confirm it"


def _fewest(decision: Decision) -> int | None:
    return fewest_to_win(decision.target) if decision.is_race else fewest_images(decision.target, decision.share)


def _sure_share(decision: Decision, assessed: Assessed) -> str:
    return f"This study can promise only that it keeps {math.floor(100 * decision.sure_share(assessed))}%."


def withheld(doubts: Sequence[str], totals: Totals) -> str:
    opening = NO_ANSWER if totals.images >= FEWEST_TO_REJECT else f"{TOO_FEW} There are {totals.samples} samples."
    return " ".join([opening, *(f"{doubt[0].upper()}{doubt[1:]}." for doubt in doubts)])


def no_quality(quality: Quality) -> str:
    return f"base scores 0 on {quality.metric}, so there is no quality to keep; read its replies in the report"


def measured_against(quality: Quality) -> str:
    """A sentence for a note, where quality is not what a reader would take it for."""
    return " There are no truths, so the promise is about agreement with base's own replies, right or wrong." * (
        quality.against == BASE
    )


def leading(answers: Sequence[Row]) -> Row:
    """The recommended row, or else the best estimate."""

    def rank(row: Row) -> tuple[bool, ...]:
        """The advice to change nothing leads only if it holds wherever something was tried."""
        return row["recommended"], row["setting"] is not None, TOO_FEW in row["note"], NONE_TRIED not in row["note"]

    return max(answers, key=rank)


def best_settings(decision: Decision) -> list[Row]:
    """A row for each place to run."""
    plain, ours = ({"runs_in": place} | _best_in(place, decision) for place in (ANY_ENGINE, OUR_RUNTIME))
    if plain["confirmed"] and ours["confirmed"] and not _beats(ours, plain, decision.minimise):
        ours["note"] += f" It is no better than {plain['setting']}, which needs only transformers."
        plain["recommended"] = True
    elif confirmed := [row for row in (ours, plain) if row["confirmed"]]:
        confirmed[0]["recommended"] = True
    return [plain, ours]


def _beats(ours: Row, plain: Row, minimise: Minimise) -> bool:
    if minimise == "money":
        return bool(ours["money_saved"] > plain["money_saved"])
    if minimise != "latency":
        return bool(work_saved(ours) > work_saved(plain))
    return bool(1 - ours["latency_saved_low"] <= (1 - plain["latency_saved"]) * (1 - LEAST_LATENCY_SAVED))


def _best_in(place: str, decision: Decision) -> Row:
    tried = [each for each in decision.assessed if each.candidate.runs_in == place]
    if not tried:
        return _no_setting(f"{NO_SETTING[place]} {NONE_TRIED}")
    faster = [each for each in filter(_may_be_faster, tried) if each.candidate.gain[0] >= LEAST_LATENCY_SAVED]
    faster.sort(key=lambda each: (each.candidate.rank, each.retained), reverse=True)
    best, estimate = pick(faster)
    if not estimate:
        return _no_setting(_shortfall(tried, faster, decision))
    if best:
        note = f"Confirmed on {best.totals.images:,} images to keep at least {100 * decision.target.retain:g}%."
        if estimate is not best:
            note += f" {estimate.candidate.label} saves more and may do as well; {outlook(decision, estimate)[1]}."
        return _row(best) | {"confirmed": True, "note": note}
    needed, p_feasible = outlook(decision, estimate)
    note = (
        f"{TOO_FEW} {NO_SETTING[place]} that {_enough(decision)} is confirmed on {decision.totals.samples:,} samples. "
        f"{estimate.candidate.label} is the best estimate; {p_feasible}. {_sure_share(decision, estimate)}"
    )
    return _row(estimate) | {"n_needed": needed, "note": note}


def _shortfall(tried: Sequence[Assessed], faster: Sequence[Assessed], decision: Decision) -> str:
    """Where no setting is known to be faster and also looks good enough."""
    none, retain = NO_SETTING[tried[0].candidate.runs_in], decision.target.retain
    if decision.totals.images < FEWEST_TO_REJECT:
        return too_few(decision)
    if not (possible := list(filter(_may_be_faster, tried))):
        return f"{NO_CHANGE} {none} saves even {LEAST_LATENCY_SAVED:.0%} of base's {SPENT[decision.minimise]}."
    if decision.is_race and any(
        each.confirmed and each.candidate.runs_in != tried[0].candidate.runs_in for each in decision.assessed
    ):
        return f"{none} is confirmed. The search does not settle those that save less than its answer."
    nearest = max(possible, key=lambda each: (each.low * decision.is_race, each.retained))
    found = f"{nearest.candidate.label} {saving(vars(nearest.candidate))} and keeps {nearest.retained:.1%}"
    if decision.rules_out(possible):
        return (
            f"{NO_CHANGE} {none} that {_enough(decision)} keeps {100 * retain:g}% of base's quality. "
            f"At best, {found}. {_sure_share(decision, nearest)}"
        )
    if nearest.promising and nearest not in faster:
        return f"{TOO_FEW} {found} of base's quality, but the timing cannot show that it {_enough(decision)}."
    if nearest.retained >= retain - 1e-9 and not decision.is_race:
        return f"{TOO_FEW} {found} of base's quality, which may be luck: a costlier setting of its method falls short."
    return f"{too_few(decision)} At best, {found} of base's quality. {_sure_share(decision, nearest)}"


def saving(row: Mapping[str, Any]) -> str:
    saved, low, high = (row[key] for key in TIME_SAVED)
    if not row.get("is_timed", True):
        return (
            f"would save about {saved:.0%} of the time"
            if row["flops_saved"] is not None
            else f"saves {row['tokens_saved']:.0%} of the prompt's tokens"
        )
    return f"saves {saved:.0%} of the time ({low:.0%} to {high:.0%})"


def _row(assessed: Assessed) -> Row:
    own, totals = assessed.candidate, assessed.totals
    row = {"method": own.method, "setting": own.label, "retained": assessed.retained, "low": assessed.low}
    row |= {"base_quality": totals.base.sum() / totals.weight, "quality": totals.kept.sum() / totals.weight}
    times = {key: getattr(own, key) if own.is_timed else None for key in (*TIME_SAVED, "latency_ms")}
    return (
        UNCONFIRMED
        | row
        | times
        | {key: getattr(own, key) for key in ("flops_saved", "tokens_saved", "money_saved")}
        | {"n": totals.samples}
    )


def _no_setting(note: str) -> Row:
    base = {"method": None, "setting": None, "retained": 1.0, "low": 1.0, "flops_saved": 0.0}
    return base | dict.fromkeys(TIME_SAVED, 0.0) | UNCONFIRMED | {"note": note}


def _where_the_time_goes(base: Row) -> str:
    whole = base["latency_ms"]
    vision, prefill = base["vision_ms"] / whole, base["first_token_ms"] / whole
    return (
        f" Of base's {whole:,.0f} ms a reply, the vision tower takes {vision:.0%}, the decoder's prefill "
        f"{prefill:.0%} and decoding {max(0, 1 - vision - prefill):.0%}."
    )
