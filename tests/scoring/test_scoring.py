from random import Random

import pytest

from visual_depth.config.sections import Scoring
from visual_depth.scoring.answers import is_degenerate, parse_option, relaxed_match, section_of
from visual_depth.scoring.cider import Cider
from visual_depth.scoring.replies import scored
from visual_depth.scoring.text import embedder_warnings, text_scores
from visual_depth.store.schemas import SCHEMAS

EMBEDDER = Scoring().embedder


def score(text, base, form, **more):
    row = dict.fromkeys(SCHEMAS["generations"].names) | {"sample": "s", "form": form, "truth": [], **more}
    row["choices"] = ["the right one", "the left one"]
    return scored([row | {"control": "base", "text": base}, row | {"text": text}], EMBEDDER)[1]


def prose(text, *references):
    return text_scores([(text, references)], EMBEDDER)[text, references]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("(B) the left one", "B"),
        ("B", "B"),
        ("Answer: B.", "B"),
        ("The correct answer is (A)", "A"),
        ("**B**. left", "B"),
        ("The marker is on the wheel. The correct answer is (B).", "B"),
        ("The answer is B because it is nearer.", "B"),
        ("The answer is A because it is nearer.", "A"),
        ("Final answer: B.", "B"),
        ("[B] dog", "B"),
        ("At first the answer is A. But no.\n**Final Answer:** B", "B"),
        ("So the best option is B", "B"),
        ("The answer is A dog", None),
        ("I think the answer is A or B", None),
        ("The answer is not B", None),
        ("Well, the answer is Blue", None),
        ("Based on the image, it is left", None),
        ("A dog sits", None),
        ("C", None),
        ("", None),
    ],
)
def test_letters_are_parsed_strictly(text, letter):
    assert (parse_option(text, 2) or [None])[0] == letter


@pytest.mark.parametrize(
    ("text", "truth", "right"),
    [
        ("105", "100", True),
        ("106", "100", False),
        ("1,200.", "1200", True),
        ("45%", "45", True),
        ("0.01", "0", False),
        ("Yes.", "yes", True),
        ("nan", "NaN", True),
    ],
)
def test_relaxed_accuracy(text, truth, right):
    assert relaxed_match(text, truth) == right


@pytest.mark.parametrize(
    ("text", "degenerate"),
    [
        ("", True),
        ("and so on " * 8, True),
        ("7", False),
        ("A man in a red hat stands in a field in a red coat.", False),
    ],
)
def test_empty_and_looping_replies_are_counted(text, degenerate):
    assert is_degenerate(text) == degenerate


def test_sections_of_a_free_chain_end_at_any_tag():
    chain = "<summary> x < 5 <CAPTION>a dog</b> stray <REASONING>unfinished"
    assert [section_of(chain, name) for name in ("summary", "caption", "reasoning", "conclusion")] == [
        "x < 5",
        "a dog",
        "unfinished",
        "",
    ]


@pytest.mark.parametrize("text", ["", "Dog", "...", "一只狗"])
def test_identical_texts_score_one(text):
    assert set(prose(text, text).values()) == {1.0}


@pytest.mark.slow
def test_text_scores_have_their_known_values():
    found = prose("the cat sat on the mat", "the cat sat on a mat", "stock prices fell")
    expected = {"rouge1": 5 / 6, "rouge2": 3 / 5, "rougeL": 5 / 6, "bleu": (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25}
    assert {metric: found[metric] for metric in expected} == pytest.approx(expected)
    assert found["semantic_similarity"] > 0.9 > 0.2 > prose("the cat sat", "stock prices fell")["semantic_similarity"]
    assert prose("чёрный кот", "белый кот")["rouge1"] == 0.5
    assert set(prose("", "a cat").values()) == {0.0}


def test_agreeing_with_a_wrong_base_is_not_being_right():
    row = score("Seven.", "seven", "short", truth=["8"])
    assert (row["exact_match"], row["exact_match_truth"]) == (1, 0)


@pytest.mark.parametrize(
    ("text", "right"), [("(B) The left one.", 1), ("(B) the right one", 0), ("(A) the left one", 0), ("B", 0)]
)
def test_index_and_answer_must_both_be_right(text, right):
    row = score(text, "(B) the left one", "index_answer", truth=["B"])
    assert (row["index_answer_match"], row["index_answer_match_truth"]) == (right, right)


def test_hidden_answers_give_no_score_against_the_truth():
    assert not [column for column in score("A", "B", "letter") if column.endswith("_truth")]


def test_a_section_is_unparsed_when_empty_and_unscored_when_bases_is():
    assert score("", "a plan", "chain", section="summary").items() >= {"unparsed_rate": 1, "rougeL": 0}.items()
    assert "rougeL" not in score("a plan", "", "chain", section="summary")
    rambling = score("Because", "B", "chain", section="conclusion", truth=["B"])
    assert (rambling["unparsed_rate"], rambling["choice_match"], rambling["choice_match_truth"]) == (1, 0, 0)


@pytest.mark.slow
def test_scripts_without_spaces_are_scored_by_character():
    found = prose("一只黑猫躺在红色的沙发上", "一只白狗躺在红色的沙发上")
    assert found["rouge1"] == pytest.approx(10 / 12)
    assert found["bleu"] == pytest.approx((10 / 12 * 8 / 11 * 6 / 10 * 5 / 9) ** 0.25)
    assert prose("แมวดำ", "แมวขาว")["rouge1"] > 0
    assert prose("काली बिल्ली", "सफ़ेद बिल्ली")["rouge1"] == 0.5


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("A tabby cat sleeps on a crimson sofa, beside 12345 skateboards and a lamp.", None),
        ("一只黑猫躺在红色的沙发上", "seems not to know"),
        ("Чёрная кошка спит на диване.", "seems not to know"),
        ("Eine schwarze Katze schläft auf dem roten Sofa.", "seems not to know"),
        ("The cat sleeps. " * 80, "reads only the first 254 tokens"),
    ],
)
@pytest.mark.slow
def test_the_embedder_tells_what_it_cannot_read(text, warning):
    assert [warning in each for each in embedder_warnings([text], EMBEDDER)] == [True] * bool(warning)


@pytest.mark.parametrize(("agreeing", "accuracy"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy(agreeing, accuracy):
    row = score("The two dogs.", "x", "short", truth=["2 dogs"] * agreeing + ["cats"] * (10 - agreeing))
    assert row["vqa_accuracy_truth"] == pytest.approx(accuracy)


@pytest.mark.parametrize(
    ("text", "truth", "expected"),
    [("Acme  Ltd", ["x", "acme ltd"], 1), ("acne", ["acme"], 0.75), ("ab", ["abcd"], 0.5), ("a", ["abcd"], 0)],
)
def test_anls(text, truth, expected):
    row = score(text, "x", "short", truth=truth)
    assert row["anls_truth"] == expected
    assert "vqa_accuracy_truth" not in row and "yes_no_accuracy_truth" not in row


@pytest.mark.parametrize(("text", "right"), [("No, there is none.", 1), ("**no**", 1), ("Nothing", 0), ("Yes", 0)])
def test_yes_no_accuracy(text, right):
    assert (
        score(text, "No.", "short", truth=["No"]).items()
        >= {"yes_no_accuracy_truth": right, "yes_no_accuracy": right}.items()
    )


def test_an_open_row_counts_towards_a_choice_datasets_main_metric():
    assert (
        score("12.", "7", "short", task="choice", truth=["12"]).items()
        >= {"choice_match": 0, "choice_match_truth": 1}.items()
    )


def test_cider_equals_cocos():
    coco = pytest.importorskip("pycocoevalcap.cider.cider")
    random = Random(0)

    def sentence():
        return " ".join(random.choices(["a", "dog", "cat", "on", "the", "red", "mat", "runs"], k=random.randint(1, 12)))

    references = {image: [sentence() for _ in range(random.randint(1, 5))] for image in range(40)}
    replies = {image: [random.choice([sentence(), given[0]])] for image, given in references.items()}
    cider = Cider(references.values())
    ours = [cider(replies[image][0].title() + ".", references[image]) for image in references]
    assert ours == pytest.approx(coco.Cider().compute_score(references, replies)[1])
    assert cider("", references[0]) == 0
