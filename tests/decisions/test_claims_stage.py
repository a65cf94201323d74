"""Each claim on a made-up study in which it holds, one in which it fails, and one that is too small."""

import numpy as np
import pytest

from decisions.made_up_claims import (
    captions_recover_more,
    decoding_stabilises,
    frontier_shift,
    image_interchangeable,
    image_stabilises,
    reasoning_no_rescue,
    recovery,
    recovery_grows,
    stepped,
    substituted,
    task_dependence,
    text_not_interchangeable,
)
from decisions.made_up_study import LAYERS, Study

# Enough to rule out an effect of 0.02, which a few unseen images could make.
AMPLE = 600
RESAMPLED = [
    image_stabilises,
    image_interchangeable,
    text_not_interchangeable,
    task_dependence,
    recovery,
    recovery_grows,
    captions_recover_more,
    decoding_stabilises,
    frontier_shift,
    reasoning_no_rescue,
]


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path, 30)


@pytest.mark.parametrize("make", RESAMPLED)
@pytest.mark.parametrize(
    ("holds", "n", "verdict"),
    [(True, AMPLE, "supported"), (False, AMPLE, "contradicted"), (True, 4, "inconclusive")],
)
def test_verdicts(tmp_path, make, holds, n, verdict):
    study = Study(tmp_path, n)
    make(study, holds)
    row = study.claim(make.__name__)
    assert row["verdict"] == verdict
    assert row["n"] == n * len(row["dataset"].split(", "))
    if verdict == "inconclusive":
        assert "needs 10, and one has only 4" in row["note"]
    else:
        assert row["low"] < row["value"] < row["high"]


@pytest.mark.parametrize(
    ("make", "value", "note"),
    [
        (text_not_interchangeable, 0.4, "keep_last the fall is 0.1"),
        (task_dependence, 0.22, "index and answer 50%"),
        (recovery, 0.04, "cut 0, gains 0.00"),
        (recovery_grows, 0.1, ""),
        (captions_recover_more, 0.25, "regained: captions"),
        (decoding_stabilises, 2**0.5 * (0.05 / 0.5 - 0.01 / 0.58), ""),
        (frontier_shift, 0.1, "fastv at equal FLOPs: -0."),
        (reasoning_no_rescue, 0.2, "direct answers 0.40"),
    ],
)
def test_known_values(study, make, value, note):
    make(study, True)
    row = study.claim(make.__name__)
    assert row["value"] == pytest.approx(value, rel=0.1)
    assert note in row["note"]


def test_what_did_not_run_is_inconclusive_and_says_so(study):
    study.add("models/m", "model", [{"model": "m", "family": "llava", "layers": LAYERS}])
    table = study.claims()
    assert {*table["claim"]} == {make.__name__ for make in RESAMPLED} | {"prefill_saving", "across_models"}
    assert table["model"].to_list() == ["m"] * 11 + ["all models"]
    assert {*table["verdict"]} == {"inconclusive"}
    assert table["note"].str.starts_with("Needs").all()


def test_a_missing_task_is_named(study):
    stepped(study, "caption", 0.1, 8)
    recovery(study, True)
    assert "choice dataset" in study.claim("task_dependence")["note"]
    assert "short-answer dataset" in study.claim("captions_recover_more")["note"]


def test_noise_in_captions_is_not_depth(tmp_path):
    study = Study(tmp_path, AMPLE)
    stepped(study, "choice", 0.5, 4)
    study.base("truncation", "caption")
    for cut in range(0, LAYERS, 2):
        study.scores("truncation", "caption", study.near(0.1 if cut < 4 else 0.8), cut=cut)
    assert study.claim("task_dependence")["verdict"] == "supported"
    study.scores("truncation", "caption", 0.8, control="noise_floor", cut=LAYERS)
    assert study.claim("task_dependence")["verdict"] == "contradicted"


def test_text_that_settles_too_contradicts(study):
    image_stabilises(study, True, text_moves=False)
    assert study.claim("image_stabilises")["verdict"] == "contradicted"


def test_surviving_the_wrong_donor_is_no_support(tmp_path):
    study = Study(tmp_path, 100)
    for control in (None, "wrong_donor"):
        substituted(study, "image", lambda gap: study.near(0.97), control=control)
    row = study.claim("image_interchangeable")
    assert row["verdict"] == "inconclusive"
    assert "ignore the image" in row["note"]


@pytest.mark.parametrize(("n", "verdict"), [(12, "inconclusive"), (40, "supported")])
def test_no_exception_among_few_images_is_not_certainty(tmp_path, n, verdict):
    study = Study(tmp_path, n)
    substituted(study, "image", lambda gap: 1.0)
    row = study.claim("image_interchangeable")
    assert (row["verdict"], row["low"], row["high"]) == (verdict, pytest.approx(0.025 ** (1 / n), abs=0.01), 1)


def test_images_count_and_not_questions(study):
    substituted(study, "image", lambda gap: study.near(0.97), image=np.repeat(list("abc"), 10))
    assert "one has only 3" in study.claim("image_interchangeable")["note"]


@pytest.mark.parametrize(("case", "verdict"), [({"summary": 0.5}, "contradicted"), ({"direct": 0.8}, "inconclusive")])
def test_reasoning_needs_both_parts_and_a_loss(tmp_path, case, verdict):
    study = Study(tmp_path, 100)
    reasoning_no_rescue(study, True, **case)
    assert study.claim("reasoning_no_rescue")["verdict"] == verdict


@pytest.mark.parametrize(
    ("costs", "value", "verdict"),
    [
        ({}, 1, "supported"),
        ({"decode": lambda cut: float(cut)}, 0.5, "contradicted"),
        ({"prefill": lambda cut: float(cut**2)}, 1, "contradicted"),
    ],
)
def test_prefill_saving(study, costs, value, verdict):
    study.costs("caption", **costs)
    row = study.claim("prefill_saving")
    assert (row["value"], row["verdict"]) == (value, verdict)


@pytest.mark.parametrize(
    ("families", "first_four", "verdict"),
    [
        (["llava_next", "qwen2_vl", "internvl"], True, "supported"),
        (["qwen2_vl", "llava", "internvl"], True, "contradicted"),
        (["llava", "internvl"], False, "contradicted"),
        (["smolvlm", "idefics3"], True, "inconclusive"),
    ],
)
def test_across_models(tmp_path, families, first_four, verdict):
    study = Study(tmp_path, 100)
    for rank, family in enumerate(families):
        one = Study(tmp_path, 100)
        one.add("models/m", "model", [{"family": family, "layers": LAYERS}])
        for make in (image_stabilises, image_interchangeable, text_not_interchangeable):
            make(one, first_four or rank == 0)
        stepped(one, "choice", 0.5, 2)
        stepped(one, "caption", 0.1, 6 + 2 * rank)
        for (name, kind), rows in one.files.items():
            study.add(name.replace("/m", f"/{family}"), kind, [row | {"model": family} for row in rows])
    assert study.claim("across_models")["verdict"] == verdict


def test_one_narrow_contradiction_among_many_does_not_contradict_them_all(tmp_path):
    study = Study(tmp_path, 100)
    for model, matches in (("m", 70), ("other", 100)):
        for target in (1, 2):
            agrees = (np.arange(100) < matches) * 1.0
            study.scores("substitution", "short", agrees, model=model, modality="image", source=0, target=target)
    verdicts = {(row["model"], row["claim"]): row["verdict"] for row in study.claims().to_dicts()}
    assert verdicts["m", "image_interchangeable"] == "contradicted"
    assert verdicts["all models", "across_models"] == "inconclusive"
