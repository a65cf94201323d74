"""A verdict as the rows of `tables/best_setting.parquet`."""

from visual_depth.core import wording
from visual_depth.core.savings import cost_of_1000
from visual_depth.core.schedules.schedule import Assessment
from visual_depth.core.stored_answer import subsets_falling_short, under_load
from visual_depth.core.verdict import Answer, Reason, Verdict
from visual_depth.names import BASE, NOT_TIMED
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED


def answer_rows(verdict: Verdict) -> list[Row]:
    """Returns a row for any engine, and one for our runtime."""
    base, coverage = verdict.costs[0], verdict.coverage
    shared = {"metric": verdict.metric, "against": verdict.against, "retain": verdict.goal.target.retain}
    shared |= {"base_score": verdict.base_score, "base_latency_ms": base.get("latency_ms"), "n": verdict.samples}
    shared |= {"images": coverage.images, "total_images": coverage.total_images, "source": coverage.source}
    shared |= {"others": list(wording.other_settings(verdict))}
    return [shared | _of_setting(each, verdict) | outcome_columns(each, verdict) for each in verdict.answers]


def outcome_columns(answer: Answer, verdict: Verdict) -> Row:
    """Returns the columns that say what was found, as data and in words."""
    is_short_of_images = answer.estimate and answer.reason is Reason.NEEDS_MORE_IMAGES
    explanation, named = wording.explanation(answer, verdict), answer.best or answer.estimate
    weak = subsets_falling_short(verdict.weak_subsets.get(named.label, ())) if named else ""
    return {
        "runs_in": answer.runs_in,
        "outcome": answer.outcome.value,
        "confirmed": bool(answer.best),
        "recommended": answer.is_recommended,
        "n_needed": answer.estimate.samples_needed(verdict.goal) if answer.estimate and is_short_of_images else None,
        "explanation": explanation,
        "note": " ".join(filter(None, [wording.note(answer.outcome, explanation), weak])),
        "weak_subsets": weak,
    }


def _of_setting(answer: Answer, verdict: Verdict) -> Row:
    if answer.reason is not Reason.FAILED_CHECKS and (named := answer.best or answer.estimate):
        base, own = (next(row for row in verdict.costs if row["setting"] == each) for each in (BASE, named.label))
        costs = {"base_cost_of_1000": cost_of_1000(base, verdict.goal), "cost_of_1000": cost_of_1000(own, verdict.goal)}
        return _of_assessment(named) | costs | {"load": under_load(base, own)}
    kept = None if answer.reason is Reason.FAILED_CHECKS else 1.0
    work = "tokens_saved" if verdict.costs[0]["flops_saved"] is None else "flops_saved"
    nothing = {"method": None, "setting": None, "retained": kept, "low": kept, "flops_saved": None}
    return nothing | dict.fromkeys((work, *TIME_SAVED), 0.0)


def _of_assessment(assessment: Assessment) -> Row:
    own, totals = assessment.savings, assessment.totals
    row = {"method": own.method, "setting": own.label, "retained": assessment.retained, "low": assessment.low}
    row |= {"base_quality": totals.base.sum() / totals.weight, "quality": totals.kept.sum() / totals.weight}
    row |= {key: getattr(own, key) for key in ("flops_saved", "tokens_saved", "money_saved", "latency_source")}
    times = {key: None if own.latency_source == NOT_TIMED else getattr(own, key) for key in (*TIME_SAVED, "latency_ms")}
    return row | times | {"n": totals.samples}
