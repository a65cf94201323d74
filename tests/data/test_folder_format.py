import os
import subprocess
import sys
from pathlib import Path

import pytest

from data.sample_files import by_id, entry, png, refusal, samples, write
from visual_depth.data.sample import Sample
from visual_depth.data.sources import check_samples, survey


def test_images_are_found_at_any_depth_and_stray_files_ignored():
    names = ["a.png", "Été 2024/IMG 1.JPG", "Été 2024/deep/b.jpeg"]
    for number, name in enumerate(names):
        write(f"photos/{name}", png(number))
    for stray in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt", ".cache/c.png", "__MACOSX/d.png"):
        write(f"photos/{stray}", "stray")
    Path("photos/loop").symlink_to(Path("photos").absolute())

    found = by_id(entry("folder", "photos"))
    assert {name: sample.images for name, sample in found.items()} == {
        name: (png(number),) for number, name in enumerate(names)
    }
    assert [found[name].subset for name in names] == ["", "Été 2024", "Été 2024"]
    overview = survey(entry("folder", "photos"), 0)
    assert (overview.task, overview.evaluation, overview.training, overview.hub) == ("caption", 3, 0, False)
    assert set(overview.files) == {Path("photos", name).absolute() for name in names}


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write("home/photos/a.png", png(0))
    assert list(by_id(entry("folder", "~/photos"))) == ["a.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_in_a_legacy_encoding_gets_an_id_that_can_be_stored():
    write(os.fsdecode(b"photos/caf\xe9.png"), png(0))
    assert list(by_id(entry("folder", "photos"))) == ["caf\\xe9.png"]


def test_questions_need_a_prompt_and_options_are_refused():
    write("photos/a.png", png(0))
    assert "needs a `prompt`" in refusal(entry("folder", "photos", task="short"))
    assert "needs options" in refusal(entry("folder", "photos", task="choice", prompt="Which?"))
    (sample,) = samples(entry("folder", "photos", task="short", prompt="How many?"))
    assert (sample.question, sample.truth) == ("", ())


def test_a_missing_or_empty_folder_is_named():
    write("empty/notes.txt", "")
    assert refusal(entry("folder", "fotos")) == f"dataset 'mine': the folder {Path.cwd()}/fotos does not exist"
    assert "holds no image" in refusal(entry("folder", "empty"))


def test_all_unreadable_images_are_reported_together_but_not_by_the_survey():
    for name, content in {"good.png": png(0), "cut.png": png(1)[:45], "empty.jpg": b""}.items():
        write(f"photos/{name}", content)
    dataset = entry("folder", "photos", limit=1, train_limit=2)
    assert survey(dataset, 0).training == 2
    message = refusal(dataset, check_samples)
    assert "cut.png: the image is damaged" in message
    assert "empty.jpg: not a readable image" in message
    assert "good.png" not in message


def test_image_key_follows_content_and_order():
    def key(name, *images):
        return Sample(name, images, "", (), (), "").image_key

    assert key("a", b"xy") == key("b", b"xy")
    assert len({key("a", b"xy"), key("a", b"x", b"y"), key("a", b"y", b"x"), key("a"), key("b")}) == 5


def test_a_survey_imports_no_heavy_library():
    write("photos/a.png", png(0))
    script = """
import sys
from visual_depth.data.sources import Dataset, survey
survey(Dataset(name="a", format="folder", source="photos"), 0)
survey(Dataset(name="b", format="demo"), 0)
survey(Dataset(name="c", format="blink", limit=3), 0)
print(*{"torch", "polars", "datasets", "matplotlib", "skimage"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_a_caption_has_room_to_end_by_itself():
    write("photos/a.png", png(0))
    assert survey(entry("folder", "photos"), 0).max_new_tokens == 128
