"""Labels as people have them, and the fields that a dataset asks for."""

import csv
import io
import json
from pathlib import Path

import pytest
import yaml

from data.sample_files import by_id, entry, png, refusal, samples, write
from visual_depth.cli import main
from visual_depth.data.sources import survey

LABELS = [
    {"Total": "$8.20", "date": "05 MAR 2018", "shop": "A, B"},
    {"Total": "9.00", "date": "13/01/2019", "shop": "C"},
    {"Total": "007", "date": "", "shop": "D"},
]
ASKED = {"fields": ["total", "date"], "prompt": "As JSON."}
SERVER = ["--model", "m", "--endpoint", "http://127.0.0.1:1/v1"]


@pytest.fixture(autouse=True)
def _images(_in_an_empty_folder):
    for number in range(3):
        write(f"d/img/{number}.png", png(number))


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return write("d/t.csv", text.getvalue())


def as_lines(rows):
    return write("d/t.jsonl", "\n".join(map(json.dumps, rows)))


def task(number, *results, **more):
    annotations = [{"result": [{"from_name": name, "value": value, **more} for name, value in results]}]
    return {"id": number, "data": {"image": f"/data/upload/4/1a2b3c4d-{number}.png"}, "annotations": annotations}


def label_files(pattern, wrap=lambda label: label):
    for number, label in enumerate(LABELS):
        write(pattern.format(number), json.dumps(wrap(label)))
    return entry("folder", "d", **ASKED)


LAYOUTS = {
    "beside each image": lambda: label_files("d/img/{}.json"),
    "named after the whole file": lambda: label_files("d/img/{}.png.json"),
    "in a folder of their own": lambda: label_files("d/key/{}.JSON"),
    "as text files": lambda: label_files("d/entities/{}.txt"),
    "in Donut's files": lambda: label_files("d/key/{}.json", lambda label: {"gt_parse": label, "meta": {}}),
    "a column each": lambda: entry(
        "table", as_csv([{"image": f"img/{n}.png", **each} for n, each in enumerate(LABELS)]), **ASKED
    ),
    "an object as the answer": lambda: entry(
        "table", as_lines([{"image": f"img/{n}.png", "answer": each} for n, each in enumerate(LABELS)]), **ASKED
    ),
    "Donut's metadata": lambda: entry(
        "table",
        as_lines(
            {"file_name": f"img/{n}.png", "ground_truth": json.dumps({"gt_parse": each, "meta": {"id": n}})}
            for n, each in enumerate(LABELS)
        ),
        **ASKED,
    ),
    "Label Studio's JSON": lambda: entry(
        "table",
        as_lines(task(n, *((key, {"text": [text]}) for key, text in each.items())) for n, each in enumerate(LABELS)),
        images="d/img",
        **ASKED,
    ),
    "Label Studio's CSV": lambda: entry(
        "table",
        as_csv(
            [
                {"annotation_id": n, "annotator": 1, "image": f"/data/local-files/?d=img%2F{n}.png", **each}
                for n, each in enumerate(LABELS)
            ]
        ),
        **ASKED,
    ),
}


def truths(dataset):
    return {each.images[0]: each.truth for each in samples(dataset)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_fields(layout):
    dataset = LAYOUTS[layout]()
    found = {
        image: {key: text or "" for key, text in json.loads(own).items()} for image, (own,) in truths(dataset).items()
    }
    assert found == {png(n): {"total": each["Total"], "date": each["date"]} for n, each in enumerate(LABELS)}
    assert (survey(dataset, 0).task, survey(dataset, 0).max_new_tokens) == ("short", 512)

    in_turn = samples(dataset.model_copy(update={"fields": {"total": "How much?", "date": "When?"}}))
    assert {(each.images[0], each.field, each.question, *each.truth) for each in in_turn} == {
        *((png(n), "total", "How much?", each["Total"]) for n, each in enumerate(LABELS)),
        *((png(n), "date", "When?", each["date"]) for n, each in enumerate(LABELS[:2])),
    }
    misspelt = dataset.model_copy(update={"fields": ["totl", "date"]})
    assert "no label has 'totl'; the nearest is 'total'" in refusal(misspelt).replace("'Total'", "'total'")


def test_nan_is_an_empty_field_and_a_spreadsheets_error_is_refused():
    def table(total):
        return entry("table", as_csv([{"image": "img/0.png", "total": total, "date": "May"}]), **ASKED)

    assert truths(table("NaN")) == {png(0): ('{"total": null, "date": "May"}',)}
    assert "row 2: a field holds the spreadsheet's error #DIV/0!" in refusal(table("#DIV/0!"))


def test_a_limit_keeps_the_fields_of_a_document_together():
    dataset = label_files("d/key/{}.json").model_copy(update={"fields": {"total": "A?", "shop": "B?"}, "limit": 5})
    assert len(drawn := samples(dataset)) == 4 and len({each.images for each in drawn}) == 2


def test_files_beside_images_are_no_truths_until_the_config_says_so():
    label_files("d/img/{}.json", lambda label: {"text": label["shop"]})
    assert not any(truths(entry("folder", "d")).values())
    assert "`labels` or `fields` would make those the truths" in survey(entry("folder", "d"), 0).describe("d")
    assert truths(entry("folder", "d", labels="d"))[png(0)] == ("A, B",)


def test_a_label_goes_to_the_nearest_image_of_its_name_and_a_tie_is_refused():
    write("d/other/0.png", png(9))
    write("d/img/0.txt", "first")
    assert truths(entry("folder", "d", labels="d")).items() >= {png(0): ("first",), png(9): ()}.items()
    write("d/a/1.txt", "one"), write("d/b/1.txt", "another")
    assert "1.png: its label could be" in refusal(entry("folder", "d", labels="d"))
    assert truths(entry("folder", "d", labels="d/b"))[png(1)] == ("another",)


def test_a_label_that_is_no_json_object_is_named():
    dataset = label_files("d/key/{}.json")
    write("d/key/1.json", '{"total": 1,}'), write("d/key/2.json", "7")
    said = refusal(dataset)
    assert "1.json: not valid JSON" in said and "2.json: with `fields`, a truth is a JSON object" in said


def test_truths_in_json_need_a_prompt_and_are_not_captions():
    rows = [{"file_name": "img/0.png", "ground_truth": json.dumps({"gt_parse": {"menu": [{"price": 100}]}, "meta": 1})}]
    assert "no question asks for them" in refusal(entry("table", as_lines(rows)))
    dataset = entry("table", as_lines(rows), prompt="Parse it.")
    assert survey(dataset, 0).task == "short" and truths(dataset) == {png(0): ('{"menu": [{"price": 100}]}',)}


def test_donuts_questions_are_a_sample_each():
    parses = [
        {"question": "Who?", "answer": "A"},
        {"question": "Who?", "answer": "Ann"},
        {"question": "When?", "answer": "1"},
    ]
    found = samples(
        entry("table", as_lines([{"file_name": "img/0.png", "ground_truth": json.dumps({"gt_parses": parses})}]))
    )
    assert {each.question: each.truth for each in found} == {"Who?": ("A", "Ann"), "When?": ("1",)}


def test_label_studios_one_control_is_the_truth_by_its_last_annotation_that_stands():
    rows = [task(n, ("state", {"choices": ["whole"]})) for n in range(3)]
    rows[0]["annotations"] += task(0, ("state", {"choices": ["dented"]}))["annotations"]
    rows[1]["annotations"] += [{"was_cancelled": True, "result": []}]
    rows[2]["annotations"] = []
    keys = {"images": "d/img", "task": "short", "prompt": "Dented?"}
    assert truths(entry("table", as_lines(rows), **keys)) == {png(0): ("dented",), png(1): ("whole",), png(2): ()}
    rows[2] = task(2, ("size", {"number": 3}))
    assert "add `fields: [state, size]`" in refusal(entry("table", as_lines(rows), **keys))


def test_label_studios_regions_become_pixels():
    box, sizes = {"x": 10, "y": 50, "width": 30, "height": 25, "rectanglelabels": ["dent"]}, {"original_width": 200}
    sizes |= {"original_height": 80}
    flat = {"annotation_id": 1, "annotator": 1, "image": "0.png", "label": json.dumps([box | sizes])}
    for table in (as_lines([task(0, ("label", box), **sizes)]), as_csv([flat])):
        (sample,) = samples(entry("table", table, images="d/img", prompt="Locate the dents."))
        assert sample.truth == ('[{"bbox_2d": [20, 40, 80, 60], "label": "dent"}]',)


def test_a_folder_for_each_class_gives_options_or_short_answers():
    write("c/train/sea_lion/1.png", png(1)), write("c/test/cat/1.png", png(2))
    lion = by_id(entry("folder", "c", labels="subfolders"))["train/sea_lion/1.png"]
    assert (lion.choices, lion.truth, lion.subset) == (("cat", "sea lion"), ("B",), "sea lion")
    assert truths(entry("folder", "c", labels="subfolders", task="short", prompt="What?"))[png(1)] == ("sea lion",)
    write("c/stray.png", png(3))
    assert "stray.png is in no subfolder" in refusal(entry("folder", "c", labels="subfolders"))


def test_init_writes_a_prompt_in_the_shape_of_the_labels_and_preview_names_the_metric(capsys):
    for number in range(3):
        write(f"d/key/{number}.json", json.dumps({"total": number, "items": [{"name": "a", "price": 1}], "shop": "s"}))
        write(f"d/box/{number}.csv", "1,2,3,4,words")
    assert main(["init", "a.yaml", *SERVER, "--data", "d", "--fields", "total,", "items"]) == 0
    (dataset,) = yaml.safe_load(Path("a.yaml").read_text())["datasets"]
    assert '{"total": "...", "items": [{"name": "...", "price": "..."}]}' in dataset["prompt"]
    assert main(["preview", "--config", "a.yaml"]) == 0
    assert "Metric: json_fields, since the truths are JSON." in capsys.readouterr().out


def test_init_has_a_small_model_asked_for_each_field_in_turn(tiny_folder):
    label_files("d/key/{}.json")
    command = ["--model", str(tiny_folder("smolvlm")), "--data", "d", "--fields", "total"]
    assert main(["init", "a.yaml", *command]) == main(["init", "b.yaml", *command, "--ask", "json"]) == 0
    fields = [yaml.safe_load(Path(name).read_text())["datasets"][0]["fields"] for name in ("a.yaml", "b.yaml")]
    assert fields == [{"total": "What is the total?"}, ["total"]]
