"""Standard benchmarks, against what lmms-eval itself asks and scores on the same files and replies."""

from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path
from random import Random
from types import SimpleNamespace

import polars as pl
import pytest
from PIL import ImageFile
from pydantic import ValidationError

from data.benchmark_copies import COPIES, GQA_IMAGES, ROWS, reply, write_copy
from data.sample_files import by_id, entry, refusal, samples, write_parquet
from visual_depth.data.benchmarks import definition
from visual_depth.data.images import open_image
from visual_depth.data.prompts import prompt_for
from visual_depth.data.sources import survey
from visual_depth.scoring.short_answers import anls, vqa_accuracy
from visual_depth.study.experiment import Score
from visual_depth.study.samples import Samples
from visual_depth.study.stage import Tables

pytestmark = pytest.mark.skipif(not find_spec("lmms_eval"), reason="needs the extra `lmms-eval`")


def local(name, **keys):
    return entry("lmms-eval", write_copy(name, Path(name).absolute()), benchmark=name, **keys)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the local copy of a benchmark in the Hub's place."""
    import datasets
    import pyarrow.parquet as pq

    def serve(name):
        def load_dataset(path, name_=None, split=None, **options):
            assert path == definition(name).config["dataset_path"]
            file = GQA_IMAGES if name_ == "testdev_balanced_images" else COPIES[name][0]
            rows = datasets.Dataset(pq.read_table(tmp_path / name / file))
            rows = rows.cast_column("image", datasets.Image()) if "image" in rows.features else rows
            return rows if split else datasets.DatasetDict({definition(name).split: rows})

        monkeypatch.setattr(datasets, "load_dataset", load_dataset)

    in_processes = datasets.Dataset.map
    monkeypatch.setattr(
        datasets.Dataset, "map", lambda *given, **keys: in_processes(*given, **keys | {"num_proc": None})
    )
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", False)  # Importing lmms-eval sets it.
    monkeypatch.setenv("LMMS_EVAL_DATASETS_CACHE", str(tmp_path))
    return serve


def their_task(name):
    from lmms_eval.api.task import ConfigurableTask
    from lmms_eval.utils import load_yaml_config

    without_judge = "mmbench_en_dev_static" if name == "mmbench_en_dev" else name
    return ConfigurableTask(config=load_yaml_config(str(definition(without_judge).file)))


def their_scores(task, replies):
    results = defaultdict(list)
    for number, doc in enumerate(task.test_docs()):
        for metric, result in task.process_results(doc, [replies[str(number)]]).items():
            results[metric].append(result)
    results.pop("submission", None)
    needs_a_folder = {"gpt_eval_score", "ocrbench_accuracy"}
    return {
        metric: task.aggregation()[metric](values, *[SimpleNamespace(output_path=".")] * (metric in needs_a_folder))
        for metric, values in results.items()
    }


def our_scores(dataset, replies, shard_size=5):
    """Through the stages, with shards that part the groups."""
    root = Path("results").absolute()
    stored, scores = "samples/mine/evaluation.parquet", "scores/truncation/m/mine.parquet"
    Samples(entry=dataset, split="evaluation", task="benchmark", seed=0, root=root, outputs={"file": stored}).run()
    pair = {"model": "m", "dataset": "mine", "task": "benchmark", "form": "benchmark"}
    rows = [
        [row | pair | {"text": replies[row["sample"]], "cut": 4, "control": control} for control in ("base", None)]
        for row in pl.read_parquet(root / stored, columns=["sample", "image", "truth"]).to_dicts()
        if row["sample"] in replies
    ]
    shards = [f"generations/truncation/m/mine/{start}.parquet" for start in range(0, len(rows), shard_size)]
    for number, shard in enumerate(shards):
        Score(root=root, inputs={"samples": [stored]}).write(
            root / shard, "generations", rows[number * shard_size :][:shard_size]
        )
    inputs = {"generations": shards, "samples": [stored]}
    Score(embedder="unused", root=root, inputs=inputs, outputs={"scores": scores}).run()
    return pl.read_parquet(root / scores).filter(pl.col("control").is_null())


def our_table():
    """Of the last scores: each metric's row against the truth."""
    root = Path("results").absolute()
    inputs = {"results": ["scores/truncation/m/mine.parquet"]}
    Tables(stage="truncation", seed=0, root=root, inputs=inputs).run()
    rows = pl.read_parquet(root / "tables/truncation.parquet").filter(against="truth")
    return rows.rows_by_key("metric", named=True, unique=True)


# For each of our metrics, lmms-eval's name for it and its value for our 1.
THEIRS = {
    "pope": {
        "benchmark_score": ("pope_accuracy", 1),
        "precision": ("pope_precision", 1),
        "recall": ("pope_recall", 1),
        "f1": ("pope_f1_score", 1),
    },
    "mme": {"mme_perception": ("mme_perception_score", 1), "mme_cognition": ("mme_cognition_score", 1)},
    "mmstar": {"mmstar_average": ("average", 1)},
    "docvqa_val": {"benchmark_score": ("anls", 1)},
    "mmbench_en_dev": {"benchmark_score": ("gpt_eval_score", 100)},
    "ocrbench": {"benchmark_score": ("ocrbench_accuracy", ROWS / 1000)},
}


@pytest.mark.parametrize("name", COPIES)
def test_prompts_images_and_scores_are_lmms_evals(name, hub):
    dataset = local(name)
    hub(name)
    found, task = by_id(dataset), their_task(name)
    assert by_id(entry("lmms-eval", benchmark=name)) == found
    assert len(found) == ROWS
    for number, doc in enumerate(task.test_docs()):
        sample = found[str(number)]
        assert prompt_for(sample, "benchmark", None) == task.doc_to_text(doc)
        assert [open_image(data).tobytes() for data in sample.images] == [
            each.tobytes() for each in task.doc_to_visual(doc)
        ]
    assert survey(dataset, 0).max_new_tokens == task.config.generation_kwargs.get("max_new_tokens", 128)

    random = Random(0)
    replies = {number: reply(sample.truth, random) for number, sample in found.items()}
    our_scores(dataset, replies)
    if name == "pope":  # Its code knows only the bare words.
        replies = {number: text.strip("().") for number, text in replies.items()}
    theirs, ours = their_scores(task, replies), our_table()
    assert 0 < ours["benchmark_score"]["mean"] < 1
    for metric, (their_name, scale) in THEIRS.get(name, {"benchmark_score": ("exact_match", 1)}).items():
        assert ours[metric]["mean"] * scale == pytest.approx(theirs[their_name])
        assert ours[metric]["low"] < ours[metric]["high"]


@pytest.mark.parametrize(
    ("name", "written", "metrics"),
    [
        ("pope", "{}.", ("benchmark_score", "precision", "recall", "f1")),
        ("pope", "{}, as far as I can see", ("benchmark_score", "f1")),
        ("gqa", "<think>Let me look.</think>\n\n{}", ("benchmark_score",)),
        ("mme", "<think>Yes or no?</think>\n\n{}", ("benchmark_score",)),
        ("mmbench_en_dev", "<think>ASSISTANT: A?</think>{} ASSISTANT: A B C", ("benchmark_score",)),
    ],
)
def test_a_right_answer_is_right_whatever_is_around_it(name, written, metrics):
    our_scores(local(name), {sample.id: written.format(sample.truth[0].title()) for sample in samples(local(name))})
    assert [our_table()[metric]["mean"] for metric in metrics] == [1] * len(metrics)


def test_a_reply_ends_at_the_tasks_stop():
    dataset = local("textvqa_val")
    bare, going_on = (
        our_scores(dataset, {each.id: each.truth[0] + rest for each in samples(dataset)})["benchmark_score_truth"].sum()
        for rest in ("", " ASSISTANT: more")
    )
    assert going_on == bare > 0


def test_a_truth_inside_an_unfinished_thought_is_no_answer():
    dataset = local("ocrbench")
    scores = our_scores(dataset, {sample.id: f"<think>It may be {sample.truth[0]}" for sample in samples(dataset)})
    assert set(scores.select("benchmark_score_truth", "unparsed_rate").rows()) == {(0, 1)}


@pytest.mark.parametrize(("name", "groups"), [("mme", 12), ("mmbench_en_dev", 9)])
def test_intervals_count_groups_and_not_rows(name, groups):
    """With every reply right, the lower end is Clopper and Pearson's for that many trials."""
    our_scores(local(name), {sample.id: sample.truth[0] for sample in samples(local(name))})
    row = our_table()["benchmark_score"]
    assert (row["mean"], row["n"]) == (1, groups)
    assert row["low"] == pytest.approx(0.025 ** (1 / groups), abs=0.03)


@pytest.mark.parametrize(
    ("keys", "totals"),
    [
        ({}, {"mme_perception": 400, "mme_cognition": 200, "mme_total": 600}),
        ({"limit": 6}, {"mme_perception": 400, "mme_cognition": 200, "mme_total": 600}),
        ({"limit": 2, "subsets": ["code_reasoning"]}, {}),
    ],
)
def test_mme_has_totals_only_over_all_their_categories(keys, totals):
    dataset = local("mme", **keys)
    our_scores(dataset, {sample.id: sample.truth[0] for sample in samples(dataset)})
    assert {metric: row["mean"] for metric, row in our_table().items() if "mme" in metric} == totals


def test_a_total_is_left_out_until_the_draw_reaches_each_category():
    our_scores(local("mme"), {each.id: each.truth[0] for each in samples(local("mme")) if each.subset != "count"})
    assert [metric for metric in our_table() if "mme" in metric] == ["mme_cognition"]


@pytest.mark.parametrize(("name", "sizes"), [("mme", {2}), ("mmbench_en_dev", {2, 3})])
def test_groups_are_drawn_whole(name, sizes):
    whole = Counter(sample.group for sample in samples(local(name)))
    assert set(whole.values()) == sizes
    for limit in range(3, ROWS):
        drawn = Counter(sample.group for sample in samples(local(name, limit=limit), seed=limit))
        assert drawn.items() <= whole.items()
        assert limit - max(sizes) < drawn.total() <= limit
    assert "less than one group" in refusal(local(name, limit=1))


def test_a_group_that_a_stage_parts_is_not_scored():
    first = samples(local("mme"))[:3]
    scores = our_scores(local("mme"), {sample.id: sample.truth[0] for sample in first})
    assert scores["benchmark_score_truth"].to_list() == [1, None, None]


def test_the_scores_for_own_files_agree_with_the_benchmarks(hub):
    random = Random(1)
    for name, metric in (("vqav2_val", vqa_accuracy), ("docvqa_val", anls)):
        found = samples(local(name))
        hub(name)
        task = their_task(name)
        for sample in found * 10:
            text = reply(sample.truth, random)
            (theirs,) = task.process_results(task.test_docs()[int(sample.id)], [text]).values()
            assert metric(text, sample.truth) == pytest.approx(theirs)


def test_refusals_name_their_cause():
    assert "the nearest is 'textvqa_val'" in refusal(entry("lmms-eval", benchmark="textvqa_vall"))
    assert "no plain mean" in refusal(entry("lmms-eval", benchmark="mmvet"))
    assert "has no split 'validation'" in refusal(entry("lmms-eval", local("pope").source, benchmark="docvqa_val"))
    write_parquet("odd/data/test-0.parquet", [COPIES["mme"][1](n, None) for n in range(3)])
    assert "'color/1.png' has 1" in refusal(entry("lmms-eval", "odd", benchmark="mme"))
    with pytest.raises(ValidationError, match="as `benchmark`"):
        entry("lmms-eval", task="pope")


def test_a_stated_limit_needs_no_download(monkeypatch):
    monkeypatch.setattr("visual_depth.data.origins._load", None)
    found = survey(entry("lmms-eval", benchmark="docvqa_val", limit=9), 0)
    assert (found.task, found.evaluation, found.max_new_tokens) == ("benchmark", 9, 32)
