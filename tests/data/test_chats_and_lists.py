"""Rows that hold more than one plain question: marks for images, earlier turns, and lists of questions."""

import base64
import csv
import json
import re

import pytest
import yaml

from data.sample_files import by_id, entry, png, refusal, samples, write, write_parquet

X, Y, Z = png(0), png(1), png(2)


@pytest.fixture(autouse=True)
def _images(_in_an_empty_folder):
    for name, data in zip("xyz", (X, Y, Z), strict=True):
        write(f"{name}.png", data)


def lines(*rows, **keys):
    return entry("table", write("t.jsonl", "\n".join(map(json.dumps, rows))), **keys)


def chat(*said):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(said)]


def read(dataset):
    return [(sample.images, sample.question, sample.truth) for _, sample in sorted(by_id(dataset).items())]


@pytest.mark.parametrize("column", ["image", "images"])
@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("<image_1><image_2>Same size?", "<image_3>And this?"),
        ("<|image_0|>\n<|image_1|>\nSame size?", "And <|image_2|>?"),
        ("<image><image>Same size?", "<image>And this?"),
        ("Same size?", "<image>And this?"),
        ([{"type": "image"}, {"type": "image"}, {"type": "text", "text": "Same size?"}], [{"type": "image"}]),
    ],
)
def test_a_later_turns_images_are_not_shown(column, first, later):
    row = {column: ["x.png", "y.png", "z.png"], "messages": chat(first, "no", later, "yes")}
    assert read(lines(row)) == [((X, Y), "Same size?", ("no",))]


@pytest.mark.parametrize(
    ("images", "written", "asked"),
    [
        (2, "Is the bolt in <image> longer than in <image>?", "Is the bolt in image 1 longer than in image 2?"),
        (2, "Before:<image>After:<image>What moved?", "Before:image 1 After:image 2 What moved?"),
        (2, "<image>\nIs it the one in <image>", "image 1\nIs it the one in image 2"),
        (2, "<image 2><image 1> Which is older?", "image 2, image 1 Which is older?"),
        (2, "Which is older? <image 1> <image 2>", "Which is older?"),
        (2, "What changes in <image>?", "What changes in the images?"),
        (1, "What is in <image>?", "What is in the image?"),
        (1, "Describe <image>.", "Describe the image."),
        (1, "Name the tool in <image 1>", "Name the tool in image 1"),
    ],
)
def test_a_sentence_keeps_the_images_that_it_speaks_of(images, written, asked):
    assert samples(lines({"images": ["x.png", "y.png"][:images], "question": written}))[0].question == asked


def test_marks_are_counted_on_through_the_options():
    row = {"images": ["x.png", "y.png", "z.png"], "question": "Which matches <image>?", "choices": ["<image>"] * 2}
    (sample,) = samples(lines(row))
    assert (sample.question, sample.choices) == ("Which matches image 1?", ("image 2", "image 3"))


def test_images_between_the_parts_of_a_turn_keep_their_places():
    parts = [{"text": "Old:"}, {"image": "x.png"}, {"text": "New:"}, {"image": "y.png"}, {"text": "Worn?"}]
    assert read(lines({"messages": chat(parts, "no")})) == [((X, Y), "Old:\nimage 1\nNew:\nimage 2\nWorn?", ("no",))]


BASE64 = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(X).decode()}


@pytest.mark.parametrize(
    "row",
    [
        {"images": ["x.png"], "query": "<image>Which tool?", "response": "saw"},
        {"images": ["x.png"], "query": "Which tool?", "response": "saw", "history": []},
        {"query": "<img>x.png</img>Which tool?", "response": "saw"},
        {"conversations": chat("Picture 1: <img>x.png</img>\nWhich tool?", "saw", "<img>y.png</img>Now?", "axe")},
        {
            "messages": chat(
                [{"type": "image", "value": "x.png"}, {"type": "text", "value": "Which tool?"}],
                [{"type": "text", "value": "saw"}],
            )
        },
        {"messages": chat([{"type": "image", "source": BASE64}, {"type": "text", "text": "Which tool?"}], "saw")},
        {"images": ["x.png"], "prompt": chat("<image>Which tool?"), "answer": "saw"},
        {"images": ["x.png"], "prompt": chat("Which tool?", "saw")},
        {"images": ["x.png"], "prompt": chat("Which tool?"), "completion": chat("", "saw")[1:]},
        {"images": ["x.png"], "prompt": chat("Which tool?"), "reward_model": {"ground_truth": "saw"}},
        {"image": "x.png", "questions": ["Which tool?"], "answers": ["saw"]},
        {"image": "x.png", "question": "Which tool?", "answer": "saw", "history": "Bought in May."},
    ],
)
def test_every_layout_keeps_its_question_and_its_truth(row):
    assert read(lines(row)) == [((X,), "Which tool?", ("saw",))]


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Is it sharp?", "response": "no", "history": [["<image>Which tool?", "saw"]]},
        {"question": "Is it sharp?", "answer": "no", "history": chat("Which tool?", "saw")},
        {"prompt": chat("Which tool?", "saw", "Is it sharp?"), "answer": "no"},
    ],
)
def test_a_rows_own_question_is_asked_after_its_history(row):
    asked = "User: Which tool?\nAssistant: saw\nUser: Is it sharp?"
    assert read(lines(row | {"image": "x.png"})) == [((X,), asked, ("no",))]


PAIRS = [((X,), "Which tool?", ("saw",)), ((X,), "How many?", ("2",))]
LISTS = {"questions": ["Which tool?", "How many?"], "answers": ["saw", "2"]}


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (LISTS, {}),
        (LISTS | {"id": 7}, {}),
        ({"q": LISTS["questions"], "a": ["saw", 2]}, {"columns": {"question": "q", "answer": "a"}}),
        ({"qa": [{"Question": "Which tool?", "answer": "saw"}, {"Question": "How many?", "answer": 2}]}, {}),
        ({"texts": [{"user": "Which tool?", "assistant": "saw"}, {"user": "How many?", "assistant": "2"}]}, {}),
    ],
)
def test_each_of_a_rows_questions_is_a_sample(row, keys):
    assert read(lines(row | {"image": "x.png"}, **keys)) == PAIRS


def test_lists_of_questions_in_parquet_and_in_csv():
    write_parquet("t.parquet", [LISTS | {"image": X}])
    with write("t.csv", "").open("w", newline="") as file:
        csv.writer(file).writerows([["image", *LISTS], ["x.png", *LISTS.values()]])
    assert read(entry("table", "t.parquet")) == read(entry("table", "t.csv")) == PAIRS


def test_each_pair_may_hold_its_own_image():
    write_parquet("t.parquet", [{"qa": [{"image": data, "question": "Which tool?"} for data in (X, Y)]}])
    assert [images for images, *_ in read(entry("table", "t.parquet"))] == [(X,), (Y,)]


def test_listed_questions_share_one_list_of_options_or_have_one_each():
    row = {"image": "x.png", "questions": ["Left?", "Right?"], "answers": ["axe", "saw"]}
    for choices, truths in ((["saw", "axe"], "BA"), ([["axe", "saw"], ["axe", "saw"]], "AB")):
        assert "".join(truth for *_, (truth,) in read(lines(row | {"choices": choices}))) == truths


def test_a_first_chat_without_a_reply_costs_the_others_no_truth():
    write_parquet("t.parquet", [{"image": "x.png", "messages": chat(*said)} for said in (["Why?"], ["Which?", "saw"])])
    assert [truth for *_, truth in read(entry("table", "t.parquet"))] == [(), ("saw",)]


def test_rows_that_share_an_id_are_all_kept_in_their_own_split():
    rows = [{"id": name, "image": "x.png", "question": f"{n}?"} for n, name in enumerate(["7", "7", "7#2", "7"])]
    dataset = lines(*rows, rows[0] | {"image": "y.png", "split": "train"})
    assert {name: each.question for name, each in by_id(dataset).items()} == {
        "7": "0?",
        "7#2": "1?",
        "7#2#2": "2?",
        "7#3": "3?",
    }
    assert list(by_id(dataset, "training")) == ["7#4"]


def test_both_fixes_for_a_reply_that_may_be_the_truth_work():
    row = {"image": "x.png", "question": "Which tool?", "response": "saw"}
    mends = map(yaml.safe_load, re.findall(r"`(columns: .*?)`", refusal(lines(row))))
    assert [samples(lines(row, **mend))[0].truth for mend in mends] == [("saw",), ()]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Is <image> like <image>?"}, "row 1: its text has 2 marks <image> for 1 image"),
        (LISTS | {"answers": ["saw"]}, "row 1: `questions` lists 2 questions, but `answers` lists 1"),
        (LISTS | {"image": ["x.png", "y.png"]}, "row 1: its 2 questions could each be on one"),
        ({"messages": chat([{"type": "text", "body": "Why?"}])}, "row 1: a turn holds a part with only type, body"),
        ({"messages": [{"role": "user", "says": "Why?"}]}, "row 1: a turn has only role, says"),
        (
            {"image": None, "messages": chat([{"type": "image"}, "Why?"], "So.")},
            "row 1: it has a place for an image",
        ),
        ({"items": [{"ask": "Why?"}]}, "Give each question a row"),
    ],
)
def test_what_would_be_lost_is_refused(row, cause):
    assert cause in refusal(lines({"image": "x.png"} | row))


def test_no_column_that_is_in_use_is_offered_as_the_image():
    assert "Add one with the path" in refusal(lines({"messages": chat("Which tool?", "saw")}))
