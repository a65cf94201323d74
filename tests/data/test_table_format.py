import base64
import json
import random
import tracemalloc
import unicodedata
from pathlib import Path

import pytest

from data.sample_files import by_id, entry, png, refusal, samples, write, write_parquet
from visual_depth.data.sources import check_samples, read_samples, survey
from visual_depth.scoring.fields import fields_of, json_fields

PLAIN = "image,question,answer\na.png,Code?,007\nmy pics/é.png,Where?,NA\n"


@pytest.fixture(autouse=True)
def _images(_in_an_empty_folder):
    write("a.png", png(0))
    write("my pics/é.png", png(1))


def table(content, name="t.csv", **keys):
    return entry("table", write(name, content), **keys)


def lines(*rows):
    return table("".join(json.dumps(row) + "\n" for row in rows), "t.jsonl")


def b64(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ", "),
        PLAIN.replace("\n", ",,\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "\n\n,,\n"),
        PLAIN.replace("/", "\\"),
        PLAIN.replace("image,question,answer", '"Image", QUESTION ,Answer'),
        unicodedata.normalize("NFD", PLAIN),
        "\ufeff" + PLAIN,
        "Images\nQuestions, exported; in May\n\n" + PLAIN,
        "sep=;\n" + PLAIN.replace(",", ";"),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(content):
    assert {name: (s.images, s.question, s.truth) for name, s in by_id(table(content)).items()} == {
        "row-1": ((png(0),), "Code?", ("007",)),
        "row-2": ((png(1),), "Where?", ("NA",)),
    }


@pytest.mark.parametrize(
    ("content", "task", "truth"),
    [
        ("image\na.png", "caption", ()),
        ("file_name,caption\na.png,A cat.", "caption", ("A cat.",)),
        ("image,answer\na.png,A cat.", "caption", ("A cat.",)),
        ('image,question,answer\na.png,When?,"[2013, 2016]"', "short", ("[2013, 2016]",)),
        ("image,question,answers\na.png,How many?,\"['2', 'two']\"", "short", ("2", "two")),
        ("image,question,A,B,C,answer\na.png,Which?,cat,dog,,hidden", "choice", ()),
    ],
)
def test_the_columns_imply_the_task(content, task, truth):
    assert survey(table(content), 0).task == task
    assert samples(table(content))[0].truth == truth


@pytest.mark.parametrize(
    "choices",
    [
        ["cat", "dog"],
        {"A": "cat", "B": "dog"},
        ["(A) cat", "(B) dog"],
        *('["cat", "dog"]', "['cat', 'dog']", "['cat' 'dog']", "cat | dog", "cat;dog", "A. cat\nB. dog"),
    ],
)
def test_options_in_any_usual_spelling(choices):
    assert samples(lines({"image": "a.png", "question": "?", "choices": choices}))[0].choices == (
        "cat",
        "dog",
    )


def test_written_out_options_keep_their_quotes_and_digits():
    for cell, choices in {
        "['say \"a\" \"b\"', 'c']": ('say "a" "b"', "c"),
        "[1.50, 2]": ("1.50", "2"),
    }.items():
        assert samples(lines({"image": "a.png", "question": "?", "choices": cell}))[0].choices == choices


@pytest.mark.parametrize("answer", ["B", "b", "(B)", "B.", "b)", "dog", "Dog", "(B) dog"])
def test_an_answer_names_its_option_by_letter_or_text(answer):
    assert samples(table(f"image,question,A,B,answer\na.png,?,cat,dog,{answer}"))[0].truth == ("B",)


def test_every_bad_row_is_reported_with_its_cause():
    message = refusal(
        table(
            "A title\n"
            "id,image,question,choices,answer\n"
            "1,a.png,Fine?,yes|no,yes\n"
            "2,gone.png,?,yes|no,yes\n"
            "3,a.png,?,yes|no,C\n"
            "4,a.png,Which letter?,B|A,A\n"
            "\n"
            "1,a.png,?,yes|no,no\n"
            "6,a.png,Red, or blue?,yes|no,no\n"
            "7,a.png,?,yes,yes\n"
            "8,a.png,?,yes||no,(A)\n"
            "9,a.png,?,yes|no,(A) no\n"
            '10,a.png,"Open?,yes|no,no\n'
        )
    ).splitlines()
    causes = {
        4: "'gone.png' is missing",
        5: "neither a letter from A to B",
        6: "could mean option A or B",
        9: "6 cells under 5 columns",
        10: "2 to 26 options, not 1",
        11: "option B is empty",
        12: "neither a letter",
        13: "quotes do not pair up",
    }
    assert message[0] == "dataset 'mine': 8 problems:"
    for line, (row, cause) in zip(message[1:], causes.items(), strict=True):
        assert f"t.csv, row {row}: " in line
        assert cause in line


def test_rows_that_cannot_serve_the_task_are_reported_with_the_other_bad_rows():
    message = refusal(table("image,question,A,B,answer\na.png,?,x,y\na.png,,x,y\na.png,?,,,B\ngone.png,?,x,y"))
    assert "row 3: the question is empty" in message
    assert "row 4: it has no options" in message
    assert "row 5: the image 'gone.png' is missing" in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "", "no header row"),
        ("t.csv", "image,question\n", "no samples for evaluation"),
        ("t.csv", "image,split\na.png,train", "no samples for evaluation"),
        ("t.csv", "imgae,question\na.png,?", "no `image` column; the nearest is 'imgae'"),
        ("t.csv", "image,qestion\na.png,?", "'qestion' looks like a misspelling of `question`"),
        ("t.csv", "image,Answer,answer\na.png,1,2", "more than one column is named 'answer'"),
        ("t.csv", PLAIN.encode("cp1252"), "save it as UTF-8"),
        ("t.jsonl", '{"image": "a.png"}\n{"image": \n', "row 2: not valid JSON"),
        ("t.jsonl", '["a.png"]', "row 1: expected an object"),
        ("t.parquet", "image", "not a readable Parquet file"),
        ("t.xlsx", "", "not a readable Excel workbook"),
        ("t.xls", "", "ends in one of .csv"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(name, content, cause):
    assert cause in refusal(table(content, name))


def test_several_images_no_image_a_hint_and_numbers_as_written():
    write(
        "sub/t.jsonl",
        '{"id": 1, "question": "Sum?", "hint": "Add.", "answer": 1.50}\n'
        '{"id": 2, "image": ["../my pics/é.png", "../a.png"], "question": "?", "answer": 0}\n'
        '{"id": 3, "image_10": "../a.png", "image_2": "../my pics/é.png", "question": "?"}\n'
        f'{{"id": 4, "image": "../my pics/é.png; {Path.cwd()}/a.png", "question": "?"}}\n',
    )
    found = by_id(entry("table", "sub/t.jsonl"))
    assert (found["1"].images, found["1"].question, found["1"].truth) == ((), "Add.\nSum?", ("1.50",))
    assert found["2"].truth == ("0",)
    assert [found[name].images for name in "234"] == [(png(1), png(0))] * 3
    assert set(by_id(entry("table", "sub/t.jsonl", task="caption"))) == set("234")


def test_a_vlmevalkit_file():
    rows = [
        ("index", "question", "hint", "A", "B", "C", "answer", "category", "image", "image_path"),
        ("7", "Again?", "", "x", "y", "z", "C", "ocr", "8", "not/here.png"),
        ("8", "Which letter?", "", "B", "A", "", "A", "ocr", b64(png(5)), "not/here.png"),
        ("9", "Same?", "Look.", "yes", "no", "", "B", "pairs", str([b64(png(6)), b64(png(7))]), ""),
    ]
    dataset = table("\n".join(map("\t".join, rows)), "t.tsv")
    assert {name: (s.images, s.choices, s.truth, s.subset) for name, s in by_id(dataset).items()} == {
        "7": ((png(5),), ("x", "y", "z"), ("C",), "ocr"),
        "8": ((png(5),), ("B", "A"), ("A",), "ocr"),
        "9": ((png(6), png(7)), ("yes", "no"), ("B",), "pairs"),
    }
    assert survey(dataset, 0).files == [Path("t.tsv").absolute()]


def test_parquet_with_embedded_and_named_images():
    images = [{"bytes": png(9), "path": "x.png"}, {"bytes": None, "path": "a.png"}, None]
    write_parquet("t.parquet", [{"Image": image, "question": "?", "answer": 3} for image in images])
    assert {name: (s.images, s.truth) for name, s in by_id(entry("table", "t.parquet")).items()} == {
        "row-1": ((png(9),), ("3",)),
        "row-2": ((png(0),), ("3",)),
        "row-3": ((), ("3",)),
    }


def test_limits_are_reported_together():
    dataset = lines(
        {"image": ["a.png"] * 65, "question": "?"},
        {"image": "a.png", "question": "?" * 50_001},
        {"image": ["a.png"] * 64, "question": "?" * 50_000},
        {"image": b64(png(0)[:45]), "question": "?"},
    )
    message = refusal(dataset, check_samples)
    assert "row 1: it has 65 images, and the limit is 64" in message
    assert "row 2: its prompt has 50,001 characters" in message
    assert "row 3" not in message
    assert "row 4, image 1: the image is damaged" in message


@pytest.mark.parametrize("name", ["t.tsv", "t.parquet"])
def test_embedded_images_are_not_held_in_memory(name):
    def peak(count):
        images = [png(number) + random.Random(number).randbytes(50_000) for number in range(count)]
        write("t.tsv", "\n".join(["image", *map(b64, images)]))
        write_parquet("t.parquet", [{"image": image} for image in images])
        tracemalloc.start()
        read = sum(len(sample.images) for sample in read_samples(entry("table", name), 0, "evaluation"))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert read == count
        return most

    assert peak(320) - peak(32) < 0.1 * 320 * 50_000


@pytest.mark.parametrize("answer", [{"text": "tea", "total": 3}, [{"name": "tea"}, {"name": "bun"}]])
@pytest.mark.parametrize("as_text", [False, True])
def test_an_answer_in_json_stays_whole_and_its_question_gets_room_and_no_instruction(tmp_path, answer, as_text):
    write(tmp_path / "a.png", png(0))
    row = {"image": "a.png", "question": "List the items.", "answer": json.dumps(answer) if as_text else answer}
    write(tmp_path / "t.jsonl", json.dumps(row))
    dataset = entry("table", tmp_path / "t.jsonl")
    (sample,), found = read_samples(dataset, 0, "evaluation"), survey(dataset, 0)
    assert [json_fields(json.dumps(answer), fields_of(each)) for each in sample.truth] == [1]
    assert (found.task, found.max_new_tokens, found.template) == ("short", 512, "{question}")
