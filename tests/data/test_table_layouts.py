"""The layouts of the field's question files, and the config keys that describe any other."""

import base64
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data.sample_files import by_id, entry, png, refusal, samples, write
from visual_depth.data.prompts import forms_of, prompt_for, without_placeholders
from visual_depth.data.sources import survey

ASKED = {"image": "x.png", "question": "Which fruit?", "answer": "plum"}
URL = "data:image/png;base64," + base64.b64encode(png(0)).decode()


@pytest.fixture(autouse=True)
def _images(_in_an_empty_folder):
    write("x.png", png(0))
    write("y.png", png(1))


def table(content, name="t.csv", **keys):
    return entry("table", write(name, content), **keys)


def document(content, **keys):
    return table(json.dumps(content, indent=1), "t.json", **keys)


def chat(*turns, role="role", text="content"):
    return [{role: who, text: said} for who, said in turns]


def truths(dataset):
    return [sample.truth for _, sample in sorted(by_id(dataset).items())]


@pytest.mark.parametrize(
    "content",
    [
        [{"question_id": 4, "image": "x.png", "text": "Which fruit?", "label": "plum"}],
        [{"image": "x.png", "text": "Which fruit?", "label": "plum"}],
        [{"image": "x.png", "instruction": "Which fruit?", "input": "", "output": "plum"}],
        [{"image": "x.png", "prompt": "Which fruit?", "answer": "plum"}],
        [{"Image": "x.png", "Question Text": "Which fruit?", "Correct Answer": "plum"}],
        [{"image": "x.png", "question": "Which fruit?", "ground_truth": "plum", "response": "pear"}],
        [{"image": "x.png", "question": "Which fruit?", "answers": [{"answer": "plum", "answer_id": 1}]}],
        [ASKED | {"question": "<image>\nWhich fruit?"}],
        [ASKED | {"hint": "nan", "location": "Oslo"}],
        [
            {
                "image": "x.png",
                "conversations": chat(("human", "Which fruit?\n<image>"), ("gpt", "plum"), role="from", text="value"),
            }
        ],
        [{"images": ["x.png"], "messages": chat(("user", "<image>Which fruit?"), ("assistant", "plum"))}],
        [
            {
                "messages": chat(
                    (
                        "user",
                        [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "Which fruit?"}],
                    ),
                    ("assistant", "plum"),
                )
            }
        ],
        [
            {
                "images": ["x.png", "y.png"],
                "messages": chat(("user", "<image>Which fruit?"), ("assistant", "plum"), ("user", "<image>And this?")),
            }
        ],
        {"version": "2", "licenses": [{"name": "CC0"}], "questions": [ASKED]},
        {"test": [ASKED], "train": [ASKED | {"image": "y.png"}]},
        {"17": ASKED},
        ASKED,
    ],
)
def test_every_layout_gives_the_same_question(content):
    (sample,) = samples(document(content))
    assert survey(document(content), 0).task == "short"
    assert (sample.images, sample.question, sample.truth) == ((png(0),), "Which fruit?", ("plum",))


def test_json_lines_in_a_json_file_keep_their_row_numbers():
    assert len(samples(table(f"{json.dumps(ASKED)}\n" * 2, "t.json"))) == 2
    assert "row 3: not valid JSON" in refusal(table(f"{json.dumps(ASKED)}\n" * 2 + "{", "t.json"))


def test_a_list_in_a_json_lines_file_is_read():
    assert len(samples(table(json.dumps([ASKED] * 2, indent=1), "t.jsonl"))) == 2


@pytest.mark.parametrize(("reference", "noted"), [("plum", True), ("A ripe plum.", False), ("一个李子", False)])
def test_labels_are_not_taken_for_captions_in_silence(reference, noted):
    summary = survey(table(f"image,question,answer\nx.png,,{reference}"), 0).describe("mine")
    assert ("look like answers" in summary) == noted


@pytest.mark.parametrize(
    "content",
    [
        [
            {"image": "x.png", "caption": "A plum."},
            {"image": "y.png", "caption": "A pear."},
            {"image": "x.png", "caption": "Fruit."},
        ],
        [
            {"id": n, "file_name": name, "text": text}
            for n, name, text in [(1, "x.png", "A plum."), (1, "x.png", "Fruit."), (2, "y.png", "A pear.")]
        ],
        [{"image": "x.png", "caption_0": "A plum.", "caption_1": "Fruit."}, {"image": "y.png", "caption_0": "A pear."}],
        {
            "images": [
                {"filename": "x.png", "sentences": [{"raw": "A plum."}, {"raw": "Fruit."}]},
                {"filename": "y.png", "sentences": [{"raw": "A pear."}]},
            ]
        },
        {
            "images": [{"id": 5, "file_name": "x.png", "coco_url": "somewhere"}, {"id": 6, "file_name": "y.png"}],
            "annotations": [
                {"image_id": n, "caption": text} for n, text in [(6, "A pear."), (5, "A plum."), (5, "Fruit.")]
            ],
        },
    ],
)
def test_every_layout_gives_an_image_all_its_captions(content):
    assert survey(document(content), 0).task == "caption"
    assert truths(document(content)) == [("A plum.", "Fruit."), ("A pear.",)]


def test_unread_text_and_no_question_is_refused_with_the_line_that_mends_it():
    content = "image;Lösung;Frage;year\nx.png;Pflaume;Welches Obst?;2020"
    message = refusal(table(content))
    assert "columns: {question: frage, answer: lösung}" in message
    assert "year" not in message
    (sample,) = samples(table(content, columns={"question": "Frage", "answer": "lösung"}))
    assert (sample.question, sample.truth) == ("Welches Obst?", ("Pflaume",))
    assert survey(table(content, task="caption"), 0).reading.ignored == ["lösung", "frage", "year"]


def test_columns_may_be_any_headers_several_or_none():
    content = "Export\n\nlinks|rechts|text|p|q|wahr|hint\nx.png|y.png|Gleich?|ja|nein|nein|secret"
    columns = {"image": ["rechts", "links"], "question": "text", "choices": ["p", "q"], "answer": "wahr", "hint": None}
    (sample,) = samples(table(content, columns=columns))
    assert sample.images == (png(1), png(0))
    assert (sample.question, sample.choices, sample.truth) == ("Gleich?", ("ja", "nein"), ("B",))
    assert "no column 'war'; the nearest is 'wahr'" in refusal(table(content, columns=columns | {"answer": "war"}))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([{"image": "x.png", "text": "A plum.", "label": "fruit"}], "would go unread"),
        ([{"image": "x.png", "text": "A plum."}, {"image": "y.png", "text": "A pear?"}], "would go unread"),
        ({"data": [ASKED], "more": [ASKED]}, "rows under 'data' and 'more'"),
        ({"images": [{"id": 1}], "annotations": [{"image_id": 1, "bbox": []}]}, "only the captions are read"),
        ({"images": [{"id": 1}], "annotations": [{"image_id": 2, "caption": "A"}]}, "does not list"),
        ([{"image": "x.png", "messages": chat(("tool", "?"))}], "`role` or `from` is 'tool'"),
        ([{"image": "x.png", "messages": chat(("user", [{"type": "audio"}]))}], "only text and images"),
    ],
)
def test_what_cannot_be_told_is_refused(content, cause):
    assert cause in refusal(document(content))


def test_images_lie_in_a_folder_or_follow_a_pattern():
    write("val/pic_0042.png", png(3))
    assert "`images:`" in refusal(document([ASKED | {"image": "pic_0042.png"}]))
    assert samples(document([ASKED | {"image": "pic_0042.png"}], images="val"))[0].images == (png(3),)
    rows = [{"imageId": 42, "question": "?"}]
    assert samples(document(rows, images="val/pic_{imageId:04}.png"))[0].images == (png(3),)
    assert "no column 'image_id'" in refusal(document(rows, images="val/{image_id}.png"))
    assert "does not exist" in refusal(document([ASKED], images="gone"))


@pytest.mark.parametrize(
    ("rows", "answers_are", "expected"),
    [
        (["1|2|3,2", "1|2|3,1"], "indexes_from_0", ["C", "B"]),
        (["1|2|3,2", "1|2|3,1"], "texts", ["B", "A"]),
        (["1|2|3,2", "1|2|3,1"], None, "ambiguous"),
        (["3|1|2,2", "3|1|2,3"], None, ["C", "A"]),
        (["cat|dog,0", "cat|dog,1"], None, ["A", "B"]),
        (["cat|dog,2", "cat|dog,1"], None, ["B", "A"]),
        (["cat|dog,1"], None, "ambiguous"),
        (["cat|dog,2"], "indexes_from_0", "names none of the 2 options"),
        (["X|Y,B", "C|A|B,A"], None, ["B", "A"]),
        (["X|Y,Y", "C|A|B,A"], None, ["B", "B"]),
        (["B|A,A"], None, "could mean option A or B"),
        (["5|7|7,7"], None, ["BC"]),
    ],
)
def test_answers_are_read_in_the_one_style_that_fits_the_file(rows, answers_are, expected):
    dataset = table(
        "image,question,choices,answer\n" + "\n".join(f"x.png,?,{row}" for row in rows), answers_are=answers_are
    )
    if isinstance(expected, str):
        assert expected in refusal(dataset)
    else:
        assert ["".join(truth) for truth in truths(dataset)] == expected


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(st.lists(st.tuples(st.permutations("0123"), st.integers(0, 3)), min_size=1, max_size=4), st.booleans())
def test_numbers_are_read_rightly_or_refused(rows, as_indexes):
    content = [
        ASKED | {"choices": list(options), "answer": right if as_indexes else options[right]} for options, right in rows
    ]
    expected = [("ABCD"[right],) for _, right in rows]
    assert truths(document(content, answers_are="indexes_from_0" if as_indexes else "texts")) == expected
    try:
        assert truths(document(content)) == expected
    except ValueError as error:
        assert "ambiguous" in str(error)


@pytest.mark.parametrize(
    "label", ["\uff08{}\uff09 ", "{}\u3001", "{}\uff0e", "{}\uff1a", "\u3010{}\u3011", "[{}] ", "({}). "]
)
@pytest.mark.parametrize("letters", ["AB", "\uff21\uff22"])
def test_an_option_has_one_letter_however_the_file_writes_its_own(label, letters):
    choices = [label.format(letter) + text for letter, text in zip(letters, "黑白", strict=True)]
    (sample,) = samples(document([ASKED | {"choices": choices, "answer": label.format(letters[1])}]))
    assert (sample.choices, sample.truth) == (("黑", "白"), ("B",))


@pytest.mark.parametrize(
    ("question", "answers", "expected"),
    [
        ("Is it ripe?", [1, 0], [("yes", "1"), ("no", "0")]),
        ("Reif?", [True, False], [("yes", "True"), ("no", "False")]),
        ("Is it ripe?", [0], [("no", "0")]),
        ("How many plums?", [1, 0], [("1",), ("0",)]),
        ("Is it ripe? Say 1 or 0.", [1, 0], [("1",), ("0",)]),
        ("Plums?", [1, 0, 2], [("1",), ("0",), ("2",)]),
        ("Plums?", [1], [("1",)]),
    ],
)
def test_truths_that_stand_for_yes_and_no_accept_those_words(question, answers, expected):
    assert truths(document([ASKED | {"question": question, "answer": answer} for answer in answers])) == expected


def test_gaps_nan_numbered_options_and_open_rows():
    rows = ["x.png,Gap?,,dog,hen,C", "x.png,Two?,cat,dog,nan,dog", "x.png,How many?,nan,nan,nan,12"]
    dataset = table("\n".join(["image,question,option1,option2,option3,answer", *rows]))
    gap, two, open_row = (sample for _, sample in sorted(by_id(dataset).items()))
    assert prompt_for(gap, "letter", None) == "Gap?\nChoices:\nB. dog\nC. hen\nAnswer with the letter."
    assert (gap.letters, gap.truth, two.choices, two.truth) == ("BC", ("C",), ("cat", "dog"), ("B",))
    assert (forms_of(open_row, "choice"), open_row.truth) == (("short",), ("12",))
    assert "1 of 3 samples has no options" in survey(dataset, 0).describe("mine")


@pytest.mark.parametrize(("split", "training"), [("train2017", 1), ("Train_v2", 1), ("trains", 0), ("val2017", 0)])
def test_training_splits(split, training):
    assert survey(document([ASKED, ASKED | {"image": "y.png", "split": split}]), 0).training == training


@pytest.mark.parametrize(
    ("text", "images", "plain"),
    [
        ("Look: <image> What is it?", 1, "Look: What is it?"),
        ("<image 1> What is it?", 1, "What is it?"),
        ("Is <image 1> older than <image_2>?", 2, "Is image 1 older than image 2?"),
        ("<image><image>\nCompare.", 2, "Compare."),
        ("What does <image> do in SVG?", 0, "What does <image> do in SVG?"),
    ],
)
def test_placeholders(text, images, plain):
    assert without_placeholders(text, images) == plain


def test_columns_that_captions_do_not_use_change_nothing():
    for unused in ({"gt": "dog"}, {"label": "dog", "prompt": "oil on canvas"}):
        dataset = document([{"image": "x.png", "caption": "A dog."} | unused])
        assert truths(dataset) == [("A dog.",)]
    ambiguous = ASKED | {"choices": ["2", "0", "1"], "answer": "0"}
    assert truths(document([ambiguous], task="caption")) == [()]


SHARED_CASES = {
    "question-in-text-column": ("short", ["yes", "no"]),
    "conversations": ("short", ["Red", "Blue"]),
    "sharegpt-messages": ("short", ["Red"]),
    "instruction-output": ("short", ["Red"]),
    "imagefolder-text": ("caption", [1, 1]),
    "nan-options": ("choice", ["A", "A", "A"]),
    "index-among-number-options": ("choice", ["C", "B"]),
    "caption-per-row": ("caption", [2, 1]),
    "image-placeholder": ("short", ["red"]),
    "openai-messages": ("short", ["Red"]),
    "coco-captions": ("caption", [1, 1]),
    "json-with-rows-under-a-key": ("short", ["open/open"]),
    "json-keyed-by-id": ("short", ["red", "blue"]),
    "vqa-answer-objects": ("short", ["red/dark red"]),
    "images-in-another-folder": ("short", ["red"]),
    "mixed-open-and-choice": ("choice", ["A", "1"]),
    "empty-first-option": ("choice", ["A", "D"]),
    "options-that-are-letters": ("choice", ["B", "D"]),
    "duplicate-option-text": ("choice", ["C/D"]),
}


@pytest.mark.parametrize("case", SHARED_CASES)
def test_the_shared_cases(shared, case):
    folder = shared / "cases" / case
    (file,) = (path for path in folder.glob("*.*") if path.suffix != ".png")
    keys = {"index": {"answers_are": "indexes_from_0"}, "images": {"images": str(folder / "val")}}.get(
        case.split("-")[0], {}
    )
    if keys:
        refusal(entry("table", file))
    dataset, (task, expected) = entry("table", file, **keys), SHARED_CASES[case]
    assert survey(dataset, 0).task == task
    assert [len(truth) if task == "caption" else "/".join(truth) for truth in truths(dataset)] == expected
    for sample in samples(dataset):
        prompt = prompt_for(sample, forms_of(sample, task)[0], None)
        assert len(sample.images) == 1
        assert "<image>" not in prompt and "nan" not in prompt
