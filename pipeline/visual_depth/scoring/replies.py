"""Scores each reply against base's reply and against the truth."""

from dataclasses import dataclass
from string import ascii_uppercase

from visual_depth.data.options import YES_AND_NO
from visual_depth.names import FIELD, MATCH_METRICS
from visual_depth.scoring.answers import final_answer, is_degenerate, normalised, parse_option, relaxed_match
from visual_depth.scoring.benchmark import BenchmarkScores
from visual_depth.scoring.cider import Cider
from visual_depth.scoring.conventions import Conventions
from visual_depth.scoring.fields import field_score, fields_of, json_fields
from visual_depth.scoring.regions import box_iou, regions_in, total_overlap, without_coordinates
from visual_depth.scoring.short_answers import (
    VQA_FEWEST_ANSWERS,
    anls,
    answer_match,
    edit_similarity,
    plain_answer,
    vqa_accuracy,
    yes_or_no,
)
from visual_depth.scoring.values import Order, same_value
from visual_depth.store.parquet import Row


@dataclass(frozen=True)
class Context:
    """The data that a row's scores depend on beyond its own sample."""

    cider: Cider | None = None
    benchmark: BenchmarkScores | None = None
    templated: bool = False
    conventions: Conventions = Conventions()  # noqa: RUF009 - it is a tuple


def scored(rows: list[Row], embedder: str, context: Context = Context()) -> list[Row]:
    """Adds the scores to the rows, and returns them.

    Each `text` becomes the answer that is scored. A reply that ends while thinking stays whole, and is wrong.
    """

    def reply_to(row: Row) -> tuple[str, ...]:
        return row["sample"], row["form"], row["section"]

    unanswered = []
    for row in rows:
        if (answer := (context.benchmark.answer if context.benchmark else final_answer)(row["text"])) is None:
            unanswered.append(row)
        else:
            row["text"] = context.conventions.in_own_pixels(answer, row)
    bases = {reply_to(row): row["text"] for row in rows if row["control"] == "base"}
    has_letters = any(row["form"] == "letter" for row in rows)
    prose = []
    for row in rows:
        row["base_text"] = bases[reply_to(row)]
        if row["form"] in ("short", "open", "caption"):
            row |= _document_scores(row, context.conventions)
        if row["form"] == "short":
            row |= _short_scores(row, context.conventions.date_order)
        elif row["form"] == "benchmark":
            assert context.benchmark
            same = normalised(row["text"]) == normalised(row["base_text"])
            row |= _as_floats({"benchmark_score": same, "unparsed_rate": is_degenerate(row["text"])})
            row |= context.benchmark.of(row)
        elif row["form"] == "letter" or row["section"] == "conclusion":
            row |= _choice_scores(row)
        elif row["form"] == "index_answer":
            # Where the letter form ran too, the metrics that both could give are left to it.
            row |= {"first_token_kl": None} if has_letters else _choice_scores(row)
            row |= _index_answer_scores(row, context.templated)
        else:
            row["unparsed_rate"] = float(is_degenerate(row["text"]))
            if context.cider and row["truth"] and not row["section"]:
                row["cider_truth"] = context.cider(row["text"], row["truth"])
            prose.append(row)
    _score_prose(prose, embedder)
    for row in unanswered:
        row["unparsed_rate"] = 1.0
        if not context.benchmark:  # Its own code has scored an empty reply.
            row |= {metric: 0.0 for metric, score in row.items() if metric.endswith("_truth") and score}
    _score_failures(rows)
    return rows


def _score_failures(rows: list[Row]) -> None:
    """Gives a failure the score 0, and takes all scores from a sample that base failed on."""
    left_out = {row["sample"] for row in rows if row["control"] == "base" and row.get("failure")}
    for row in rows:
        if row["sample"] in left_out or row.get("failure"):
            scores = [name for name in row if name.removesuffix("_truth") in MATCH_METRICS and row[name] is not None]
            row |= dict.fromkeys(scores, None if row["sample"] in left_out else 0.0)


def _document_scores(row: Row, conventions: Conventions) -> Row:
    """Returns the `edit_similarity`, and the `json_fields` and `box_iou` against the references that they suit."""
    scores: Row = {}
    for against, texts in (("", [row["base_text"]]), ("_truth", row["truth"] or [])):
        each = [structured_scores(row, text, conventions, is_truth=bool(against)) for text in texts]
        scores |= {f"edit_similarity{against}": edit_similarity(row["text"], texts)} if texts else {}
        scores |= {name + against: max(own.get(name, 0) for own in each) for own in each for name in own}
    return scores | {"field_scores": _field_scores(row, conventions)}


def _field_scores(row: Row, conventions: Conventions) -> list[Row] | None:
    """Scores each filled field of the first truth on its own, or without truths each of base's reply."""
    text, reference = row["text"], (row["truth"] or [row["base_text"]])[0]
    if conventions.frames:
        text, reference = without_coordinates(text), without_coordinates(reference)
    if not isinstance(wanted := fields_of(reference), dict):
        return None
    given = own if isinstance(own := fields_of(text), dict) else {}
    scores = {name: field_score(given.get(name, []), value, conventions.date_order) for name, value in wanted.items()}
    return [{"subset": FIELD + name, "score": score} for name, score in scores.items()]


def structured_scores(row: Row, reference: str, conventions: Conventions, is_truth: bool) -> Row:
    """Returns a reply's `box_iou` if the reference has regions, and its `json_fields` if the reference is JSON."""
    text, scores, regions = row["text"], {}, (0.0, 0)
    if frames := conventions.frames:
        given = regions_in(text, frames.replies, row.get("image_size"))
        wanted = regions_in(reference, frames.truths if is_truth else frames.replies, row.get("image_size"))
        scores = {"box_iou": box_iou(given, wanted)} if wanted else {}
        regions = total_overlap(given, wanted), len(given) + len(wanted)
        text, reference = without_coordinates(text), without_coordinates(reference)
    if (fields := fields_of(reference)) is not None:
        scores["json_fields"] = min(1.0, json_fields(text, fields, conventions.date_order, regions))
    return scores


def _short_scores(row: Row, order: Order | None) -> Row:
    text, base, truth = row["text"], row["base_text"], row["truth"] or []
    scores: Row = {"unparsed_rate": is_degenerate(text)}
    for against, answers in (("", [base]), ("_truth", truth)):
        if answers:
            same = plain_answer(text) in map(plain_answer, answers)
            scores[f"exact_match{against}"] = same or any(same_value(text, each, order) for each in answers)
            scores[f"anls{against}"] = same or anls(normalised(text), list(map(normalised, answers)))
    if truth:
        scores["answer_match_truth"] = any(answer_match(text, answer, order) for answer in truth)
        scores["relaxed_accuracy_truth"] = any(relaxed_match(text, answer) for answer in truth)
    if row["task"] == "choice":  # So that the main metric of a file with both kinds of question covers all its rows.
        scores["choice_match"] = scores["exact_match"]
        scores |= {"choice_match_truth": scores["answer_match_truth"]} if truth else {}
    if len(truth) >= VQA_FEWEST_ANSWERS:
        scores["vqa_accuracy_truth"] = vqa_accuracy(text, truth)
    if is_binary := _is_yes_or_no(truth):
        scores["yes_no_accuracy_truth"] = yes_or_no(text) == normalised(truth[0])
    if (is_binary or not truth) and yes_or_no(base):
        scores["yes_no_accuracy"] = yes_or_no(text) == yes_or_no(base)
    return _as_floats(scores)


def _is_yes_or_no(truth: list[str]) -> bool:
    """Says whether the truth is yes or no. The word may be followed by the file's own spelling of it, such as 1."""
    said = list(map(normalised, truth))
    return any(said[:1] == [word] and set(said) <= {word, *others} for word, others in YES_AND_NO.items())


def _choice_scores(row: Row) -> Row:
    given, base = (parse_option(row[text], len(row["choices"])) for text in ("text", "base_text"))
    scores = {} if row["form"] == "letter" else {"unparsed_rate": given is None}
    if row["base_text"] or not row["section"]:
        scores["choice_match"] = given[0] == base[0] if given and base else row["text"] == row["base_text"]
    if row["truth"]:
        scores["choice_match_truth"] = given is not None and given[0] in row["truth"]
    return _as_floats(scores)


def _index_answer_scores(row: Row, templated: bool) -> Row:
    given, base = (parse_option(row[text], len(row["choices"])) for text in ("text", "base_text"))
    same = given == base if given else row["text"] == row["base_text"]
    scores = {"index_answer_match": same, "unparsed_rate": given is None}
    if row["truth"]:
        right = [(letter, normalised(row["choices"][ascii_uppercase.index(letter)])) for letter in row["truth"]]
        if templated:  # A user's template need not ask for the option's text.
            right += [(letter, "") for letter in row["truth"]]
        scores["index_answer_match_truth"] = given in right
    return _as_floats(scores)


def _as_floats(scores: Row) -> Row:
    return {metric: float(score) for metric, score in scores.items()}


def _score_prose(rows: list[Row], embedder: str) -> None:
    # A chain's section is not scored where base's is empty, and the truth says nothing about it.
    wanted = [(row, "", (row["base_text"],)) for row in rows if row["base_text"] or not row["section"]]
    wanted += [(row, "_truth", tuple(row["truth"])) for row in rows if row["truth"] and not row["section"]]
    if wanted:
        from visual_depth.scoring.text import text_scores  # Takes seconds, which answers need not wait for.

        scores = text_scores([(row["text"], references) for row, _, references in wanted], embedder)
        for row, against, references in wanted:
            row |= {metric + against: score for metric, score in scores[row["text"], references].items()}
