import numpy as np
import pytest

from decisions.made_up_study import LAYERS, Study
from visual_depth.errors import InputError


def truncated(study, task, true_cut, level=1.0, **columns):
    """Agreement steps from 0.5 to `level` at the true cut; the KL is 0 at cut 2 and from 8 on."""
    study.base("truncation", task, **columns)
    for cut in range(LAYERS + 1):
        kl = 0.0 if cut >= 8 or cut == 2 else 0.1
        study.scores("truncation", task, level if cut >= true_cut else 0.5, cut=cut, first_token_kl=kl, **columns)
    return study


def recovered(study, task):
    study.base("recovery", task, adapted=False)
    study.scores("recovery", task, 1.0, control="style_only", cut=0, adapted=True)
    for cut in (3, 6, 9):
        study.scores("recovery", task, 1.0 if cut >= 9 else 0.5, cut=cut, adapted=False)
        study.scores("recovery", task, 1.0, cut=cut, adapted=True)
    return study


def test_a_confirmed_cut_comes_with_its_savings_and_the_predictors(tmp_path):
    study = truncated(Study(tmp_path), "caption", 9)
    settled = {"model": "m", "dataset": "caption", "metric": "entropy"}
    layers = [settled | {"modality": "text", "layer": 1}, settled | {"modality": "image", "layer": 10}]
    study.add("tables/stabilisation", "stabilisation", layers)
    row = study.recommend()["caption", False]
    assert (row["cut"], row["confirmed"], row["against"], row["n"], row["n_needed"]) == (
        9,
        True,
        "base",
        200,
        None,
    )
    assert 0.95 < row["low"] < row["retained"] == 1
    assert row["flops_saved"] == row["latency_saved"] == row["cache_saved"] == pytest.approx(3 / 20)
    assert (row["stabilisation_cut"], row["stabilisation_retained"]) == (10, 1)
    assert (row["vtw_cut"], row["vtw_retained"]) == (8, 0.5)


@pytest.mark.parametrize("n", [1, 8, 49])
def test_few_samples_give_an_estimate_but_no_count(tmp_path, n):
    row = truncated(Study(tmp_path, n), "short", 7).recommend()["short", False]
    assert (row["cut"], row["confirmed"], row["n_needed"]) == (7, False, None)
    assert "needs 67 images or more" in row["note"]


def test_more_samples_give_a_count_that_suffices(tmp_path):
    rows = truncated(Study(tmp_path, 50), "short", 7).recommend()
    needed = rows["short", False]["n_needed"]
    assert f"more samples, {needed:,} in all" in rows["short", False]["note"]
    assert (rows["all tasks", False]["confirmed"], rows["all tasks", False]["n_needed"]) == (False, needed)
    assert truncated(Study(tmp_path, needed), "short", 7).recommend()["short", False]["confirmed"]


def test_questions_on_few_images_are_little_evidence(tmp_path):
    study = truncated(Study(tmp_path), "short", 7, image=np.repeat(list("abcde"), 40))
    assert not study.recommend()["short", False]["confirmed"]


def test_the_truth_outranks_agreement(tmp_path):
    study = Study(tmp_path, 400)
    right = np.arange(400) % 2 * 1.0
    study.base("truncation", "choice", truth=right)
    study.scores("truncation", "choice", 1.0, right / 2, cut=3)
    study.scores("truncation", "choice", 0.6, right, cut=6)
    study.scores("truncation", "choice", cut=6, form="index_answer", index_answer_match_truth=0.0)
    row = study.recommend()["choice", False]
    assert (row["cut"], row["against"], row["confirmed"], row["vtw_cut"]) == (6, "truth", True, None)


def test_agreement_is_relative_to_the_noise_floor(tmp_path):
    study = truncated(Study(tmp_path), "caption", 7, level=0.9)
    row = study.recommend()["caption", False]
    assert (row["cut"], row["confirmed"], row["retained"]) == (LAYERS, False, 1)
    assert "90.0%" in row["note"]
    study.scores("truncation", "caption", 0.9, control="noise_floor", cut=LAYERS)
    assert study.recommend()["caption", False]["cut"] == 7


def test_a_base_that_scores_nothing_has_no_cut(tmp_path):
    rows = truncated(Study(tmp_path), "short", 7, truth=0.0).recommend()
    for row in rows.values():
        assert (row["cut"], row["confirmed"], row["retained"]) == (LAYERS, False, None)
    assert "Base scores 0" in rows["short", False]["note"]


def test_only_the_full_depth_was_tried(tmp_path):
    study = Study(tmp_path)
    study.base("truncation", "short")
    assert study.recommend()["short", False]["cut"] == LAYERS


@pytest.mark.parametrize("blind", [0.3, 1.0])
def test_the_note_tells_of_a_task_that_needs_no_image(tmp_path, blind):
    study = truncated(Study(tmp_path), "short", 0)
    study.scores("truncation", "short", blind, control="no_image", cut=LAYERS)
    assert ("does not need the image" in study.recommend()["short", False]["note"]) == (blind == 1)


def test_adapters_and_the_cut_for_all_tasks(tmp_path):
    study = recovered(truncated(truncated(Study(tmp_path), "caption", 8), "short", 4), "caption")
    rows = study.recommend()
    assert {key: row["cut"] for key, row in rows.items()} == {
        ("caption", False): 8,
        ("caption", True): 3,
        ("short", False): 4,
        ("all tasks", False): 8,
        # Short answers need 4, and the next trained cut is 6.
        ("all tasks", True): 6,
    }
    assert all(row["confirmed"] for row in rows.values())
    assert rows["all tasks", True]["task"] is None


def test_recovery_stands_in_for_truncation(tmp_path):
    assert recovered(Study(tmp_path), "caption").recommend()["caption", False]["cut"] == 9


def test_no_scores_give_no_rows(tmp_path):
    assert Study(tmp_path).recommend() == {}


@pytest.mark.parametrize(("truth", "against", "cut"), [([], "base", 6), (["a cat", "cats"], "truth", 3)])
def test_a_function_of_the_users_scores_the_texts(tmp_path, truth, against, cut):
    (tmp_path / "mine.py").write_text("def ends(text, references):\n    return text[-3:] == references[0][-3:]\n")
    study = Study(tmp_path)
    base_text = "one cat" if truth else "the dog"
    texts = {LAYERS: base_text, 0: "a car", 3: "the cat", 6: base_text}
    for depth, text in texts.items():
        control = "base" if depth == LAYERS else None
        study.scores("truncation", "caption", 0.0, control=control, cut=depth, text=text, base_text=base_text)
    for rows in study.files.values():
        for row in rows:
            row["truth"] = truth
    row = study.recommend(metric={"caption": f"{tmp_path}/mine.py:ends"})["caption", False]
    assert (row["against"], row["cut"], row["confirmed"]) == (against, cut, True)


def test_a_metric_that_needs_answers_names_the_dataset_without_them(tmp_path):
    with pytest.raises(InputError, match="dataset 'short' has no 'relaxed_accuracy'"):
        truncated(Study(tmp_path, 4), "short", 7).recommend(metric="relaxed_accuracy")


def test_an_adapter_that_falls_short_says_that_deeper_cuts_were_not_tried(tmp_path):
    study = Study(tmp_path)
    study.base("recovery", "caption", adapted=False)
    for adapted in (False, True):
        study.scores("recovery", "caption", 0.5, cut=3, adapted=adapted)
    row = study.recommend()["caption", True]
    assert row["cut"] == LAYERS and "add a deeper cut to recovery.cuts" in row["note"]
