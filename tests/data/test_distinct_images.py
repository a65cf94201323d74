"""The survey's count of distinct images, in which evidence is measured."""

import pytest

from data.sample_files import entry, png, samples, write, write_parquet
from visual_depth.data import image_refs
from visual_depth.data.records import Record, distinct_images
from visual_depth.data.sources import survey


def table(*rows, **keys):
    for number in range(4):
        write(f"{number}.png", png(number))
    write("copy-of-0.png", png(0))
    return entry("table", write("t.csv", "\n".join(["image,question,answer", *rows])), **keys)


@pytest.mark.parametrize(
    ("rows", "images"),
    [
        (["0.png,A?,x", "0.png,B?,x", "1.png,C?,x"], 2),
        (["0.png,A?,x", "copy-of-0.png,B?,x"], 1),
        (["0.png,A?,x", "0.png;1.png,B?,x", "copy-of-0.png;1.png,C?,x", "1.png;0.png,D?,x"], 3),
        (["0.png,A?,x", ",B?,x", ",C?,x"], 1),
        (["0.png,A?,x", "1.png,B?,", "2.png,C?,"], 1),
        (["0.png,A?,", "1.png,B?,", "1.png,C?,"], 2),
        (["0.png,A?,", ",B?,x"], 0),
    ],
    ids=["shared", "copied", "sets", "no image", "some truths", "no truths", "no image with a truth"],
)
def test_images_are_counted_and_not_rows(rows, images):
    found = survey(table(*rows), 0)
    assert (found.evaluation, found.images) == (len(rows), images)


@pytest.mark.parametrize("keys", [{}, {"limit": 2}, {"limit": 5}, {"train_limit": 3}])
def test_only_the_drawn_evaluation_samples_count(keys):
    dataset = table(*(f"{number % 4}.png,Q{number}?,x" for number in range(12)), **keys)
    assert survey(dataset, 0).images == len({sample.image_key for sample in samples(dataset)})


def test_an_embedded_image_equals_a_file_with_its_content():
    write("0.png", png(0))
    images = [{"bytes": png(number), "path": None} for number in (0, 1, 1)] + [{"bytes": None, "path": "0.png"}]
    write_parquet("t.parquet", [{"image": image, "question": "Why?", "answer": "x"} for image in images])
    assert survey(entry("table", "t.parquet"), 0).images == 2


def test_a_group_counts_once():
    images = [(write(f"{number}.png", png(number)),) for number in range(3)]
    rows = zip(images, ("pair", "pair", "other"), strict=True)
    assert distinct_images([Record("id", "here", shown, group=group) for shown, group in rows]) == 2


def test_files_of_different_sizes_are_not_read(monkeypatch):
    for number in range(3):
        write(f"photos/{number}.png", png(0) + b"\0" * number)
    monkeypatch.setattr(image_refs, "read_file", None)
    assert survey(entry("folder", "photos"), 0).images == 3


@pytest.mark.parametrize("task", ["caption", "short", "open", "choice"])
def test_each_sample_of_the_demo_has_its_own_image(task):
    assert survey(entry("demo", task=task, limit=12), 0).images == 12


def test_a_hub_source_that_is_not_read_gives_its_upper_bound(monkeypatch):
    monkeypatch.setattr("visual_depth.data.origins._load", None)
    assert survey(entry("chartqa", limit=9, size=2500), 0).images == 9
