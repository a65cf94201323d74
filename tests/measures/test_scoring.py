import pytest

from visual_depth.measures.text import text_scores
from visual_depth.spec.settings import Scoring
from visual_depth.stages.score import scored
from visual_depth.store.schemas import SCHEMAS
from visual_depth.tasks.answers import is_degenerate, parse_option, relaxed_match, section_of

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


def test_text_scores_have_their_known_values():
    found = prose("the cat sat on the mat", "the cat sat on a mat", "stock prices fell")
    expected = {"rouge1": 5 / 6, "rouge2": 3 / 5, "rougeL": 5 / 6, "bleu": (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25}
    assert {metric: found[metric] for metric in expected} == pytest.approx(expected)
    assert found["semantic_similarity"] > 0.9 > 0.2 > prose("the cat sat", "stock prices fell")["semantic_similarity"]
    assert prose("чёрный кот", "белый кот")["rouge1"] == 0.5
    assert set(prose("", "a cat").values()) == {0.0}


def test_agreeing_with_a_wrong_base_is_not_being_right():
    row = score("Seven.", "seven", "short", truth=["7"])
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
