"""Replies that are right, in spellings other than the truth's."""

# ruff: noqa: RUF001
import pytest

from visual_depth.scoring.answers import parse_option
from visual_depth.scoring.fields import fields_of, json_fields
from visual_depth.scoring.replies import scored
from visual_depth.store.schemas import SCHEMAS


def score(text, truth, form="short", base="x"):
    row = dict.fromkeys(SCHEMAS["generations"].names) | {"sample": "s", "form": form, "truth": truth}
    row["choices"] = ["狗", "鸟", "猫（小）"]
    return scored([row | {"control": "base", "text": base}, row | {"text": text}], "unused")[1]


@pytest.mark.parametrize(
    "text",
    [
        *("答案是 C", "答案：C", "正確答案為（C）。", "图中有猫，所以答案是C因为它最小", "不选A，故选C。", "选项C"),
        *("（C）貓", "C。", "Ｃ", "C、猫", "【C】", "答えはCです", "정답은 C입니다"),
        *("The correct answer is c.", "c", "(c) a cat", "c) a cat", "So, answer: c", r"It is small, so $\boxed{C}$."),
    ],
)
def test_a_letter_is_found_in_any_script_and_case(text):
    assert parse_option(text, 3)[0] == "C"


@pytest.mark.parametrize(
    "text",
    [
        "The answer is a cat.",
        "a cat",
        "a.m.",
        "a, b or c",
        "答案是A或B",
        "答案不是C",
        "答案是Cat",
        "I say the answer is Bébé",
    ],
)
def test_what_names_no_one_option_has_no_letter(text):
    assert parse_option(text, 3) is None


def test_a_full_width_reply_gives_the_options_text_too():
    assert score("（C）猫（小）。", ["C"], "index_answer")["index_answer_match_truth"] == 1


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        ("Two", "2"),
        ("2.", "2"),
        ("21", "twenty-one"),
        ("Sixty six bolts.", "66 bolts"),
        ("**4**", "4"),
        ("１２。", "12"),
    ],
)
def test_the_spelling_of_a_short_answer_does_not_count(text, truth):
    row = score(text, [truth], base=truth)
    assert [row[metric + against] for metric in ("exact_match", "anls") for against in ("", "_truth")] == [1] * 4


@pytest.mark.parametrize(("text", "truth"), [("Sixteen", "6"), ("-2", "2"), ("7", "007"), ("10²", "102"), ("Yes", "1")])
def test_another_answer_stays_wrong(text, truth):
    assert score(text, [truth])["exact_match_truth"] == 0


def test_a_full_stop_is_no_edit():
    assert score("acne.", ["acme"])["anls_truth"] == 0.75


def test_a_truth_that_was_written_as_1_is_scored_as_yes():
    assert score("Yes", ["yes", "1"]).items() >= {"exact_match_truth": 1, "yes_no_accuracy_truth": 1}.items()


@pytest.mark.parametrize(
    "text",
    [
        "<think>I count five posts.</think>\n\n5",
        "I count five posts.\n</think>\n\n5",
        "<think>Four?</think><think>No, one more.</think> <answer> 5 </answer>",
        "◁think▷I count five posts.◁/think▷5",
        "[THINK]I count five posts.[/THINK]5",
    ],
)
def test_only_the_final_answer_is_scored(text):
    row = score(text, ["5"], base="<think>Another thought.</think>5")
    assert row.items() >= {"text": "5", "exact_match": 1, "exact_match_truth": 1, "relaxed_accuracy_truth": 1}.items()


def test_no_letter_is_taken_from_a_thought():
    assert parse_option("<think>The answer is A. Or not.</think>\n(B)", 3)[0] == "B"
    assert parse_option("<think>The answer is A. Or", 3) is None


def test_a_reply_that_ends_while_thinking_is_unparsed_and_agrees_with_no_other():
    row = score("<think>5 posts", ["5 posts"], base="<think>Let me see")
    assert (row["unparsed_rate"], row["anls_truth"], row["exact_match"]) == (1, 0, 0)


@pytest.mark.parametrize(
    ("text", "truth", "right"),
    [
        ("There are three bars in the chart.", "3", True),
        ("In 2019, 11.8 percent of them were poor.", "11.8", True),
        ("Sales reached $1,200 that year.", "1200", True),
        ("The car is **dark red**, with a dent.", "Dark red", True),
        ("Yes, there is a dog.", "yes", True),
        ("The answer is no.", "No", True),
        ("图中有三只猫。", "三只", True),
        ("It fell to -3.", "3", False),
        ("It is 13, or 3.5 a day.", "3", False),
        ("There are 3 or 4.", "3", False),
        ("It is between 3 and 5.", "3", False),
        ("It is not a cat.", "cat", False),
        ("The dog is larger than the cat.", "cat", False),
        ("It is red or blue.", "red", False),
        ("It is a category.", "cat", False),
        ("It is a dog.", "A", False),
        ("Yes, and there is no cat.", "no", False),
    ],
)
def test_a_sentence_is_right_if_it_gives_the_answer(text, truth, right):
    assert score(text, [truth]).items() >= {"answer_match_truth": right, "exact_match_truth": 0}.items()


RECEIPT = '{"shop": "Café Nord", "total": 12.5, "paid": true, "items": [{"name": "tea"}]}'


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ('{"items":[{"name":"tea"}],"paid":true,"total":12.50,"shop":"café  nord"}', 1),
        (f"Here it is:\n```json\n{RECEIPT}\n```\nAnything else?", 1),
        (RECEIPT.replace("12.5", '"12.50"'), 1),
        (RECEIPT.replace("12.5", '"012.5"'), 3 / 4),
        (RECEIPT.replace("12.5", "13"), 3 / 4),
        (RECEIPT.replace("true", "1"), 3 / 4),
        (RECEIPT.replace(', "paid": true', ""), 6 / 7),
        (RECEIPT.replace("]", ', {"name": "bun"}]'), 8 / 9),
        *((text, 0) for text in (RECEIPT[:-1], "", "12.5", "{}", "[" * 100_000, '{"total": 1e99999999999999999999}')),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_is_scored_field_by_field(text, score):
    assert json_fields(text, fields_of(RECEIPT)) == score
