"""Scores generations against base and against the truth. No vision-language model is loaded."""

from collections.abc import Iterator
from pathlib import Path
from string import ascii_uppercase

from visual_depth.stages.job import Job
from visual_depth.stages.progress import with_progress
from visual_depth.store import parquet
from visual_depth.store.parquet import Row
from visual_depth.tasks.answers import is_degenerate, normalised, parse_option, relaxed_match


def run(job: Job) -> None:
    shards = with_progress(job, job.inputs, "shards")
    job.write(job.outputs[0], "scores", (rows for shard in shards for rows in _batches(shard, job)))


def _batches(shard: Path, job: Job) -> Iterator[list[Row]]:
    """Row groups hold whole samples, so each row finds its base in the same batch."""
    rows: list[Row] = []
    for group in parquet.row_groups(shard):
        rows += group.to_pylist()
        if len(rows) > 50_000:
            yield scored(rows, job.settings["embedder"])
            rows = []
    yield scored(rows, job.settings["embedder"])


def scored(rows: list[Row], embedder: str) -> list[Row]:
    def reply_to(row: Row) -> tuple[str, ...]:
        return row["sample"], row["form"], row["section"]

    bases = {reply_to(row): row["text"] for row in rows if row["control"] == "base"}
    has_letters = any(row["form"] == "letter" for row in rows)
    prose = []
    for row in rows:
        row["base_text"] = bases[reply_to(row)]
        if row["form"] == "short":
            row |= _short_scores(row)
        elif row["form"] == "letter" or row["section"] == "conclusion":
            row |= _choice_scores(row)
        elif row["form"] == "index_answer":
            # Where the letter form ran too, the metrics that both could give are left to it.
            row |= {"first_token_kl": None} if has_letters else _choice_scores(row)
            row |= _index_answer_scores(row)
        else:
            row["unparsed_rate"] = float(is_degenerate(row["text"]))
            prose.append(row)
    _score_prose(prose, embedder)
    return rows


def _short_scores(row: Row) -> Row:
    text, truth = row["text"], row["truth"]
    scores = {
        "exact_match": normalised(text) == normalised(row["base_text"]),
        "unparsed_rate": is_degenerate(text),
    }
    if truth:
        scores["exact_match_truth"] = normalised(text) in map(normalised, truth)
        scores["relaxed_accuracy_truth"] = any(relaxed_match(text, answer) for answer in truth)
    return _as_floats(scores)


def _choice_scores(row: Row) -> Row:
    given, base = (parse_option(row[text], len(row["choices"])) for text in ("text", "base_text"))
    scores = {} if row["form"] == "letter" else {"unparsed_rate": given is None}
    if row["base_text"] or not row["section"]:
        scores["choice_match"] = given[0] == base[0] if given and base else row["text"] == row["base_text"]
    if row["truth"]:
        scores["choice_match_truth"] = given is not None and given[0] in row["truth"]
    return _as_floats(scores)


def _index_answer_scores(row: Row) -> Row:
    given, base = (parse_option(row[text], len(row["choices"])) for text in ("text", "base_text"))
    same = given == base if given else row["text"] == row["base_text"]
    scores = {"index_answer_match": same, "unparsed_rate": given is None}
    if row["truth"]:
        right = [(letter, normalised(row["choices"][ascii_uppercase.index(letter)])) for letter in row["truth"]]
        scores["index_answer_match_truth"] = given in right
    return _as_floats(scores)


def _as_floats(scores: dict[str, bool]) -> Row:
    return {metric: float(score) for metric, score in scores.items()}


def _score_prose(rows: list[Row], embedder: str) -> None:
    # A chain's section is not scored where base's is empty, and the truth says nothing about it.
    wanted = [(row, "", (row["base_text"],)) for row in rows if row["base_text"] or not row["section"]]
    wanted += [(row, "_truth", tuple(row["truth"])) for row in rows if row["truth"] and not row["section"]]
    if wanted:
        from visual_depth.measures.text import text_scores  # Takes seconds, which answers need not wait for.

        scores = text_scores([(row["text"], references) for row, _, references in wanted], embedder)
        for row, against, references in wanted:
            row |= {metric + against: score for metric, score in scores[row["text"], references].items()}
