import json
import shutil
from pathlib import Path

import pytest

from data.sample_files import by_id, entry, png, refusal, samples, write, write_parquet
from visual_depth.data.sources import check_samples, prefetch, survey

REAL = Path(__file__).parents[3] / "shared" / "data"


def image(number):
    return {"bytes": png(number), "path": f"{number}.png"}


def blink_row(subtask, number, answer):
    return {
        "idx": f"val_{subtask}_{number}",
        "question": "Which?",
        "sub_task": subtask.replace("_", " "),
        **{f"image_{slot}": image(10 * number + slot) if slot <= number else None for slot in (1, 2, 3, 4)},
        "choices": ["B", "A"],
        "answer": answer,
        "prompt": "Two points are marked. Which?\nSelect from the following choices.\n(A) B\n(B) A",
    }


def hub_layout(format):
    """A folder as the Hub holds it. Returns the config that reads it and the samples to expect."""
    if format == "blink":
        for subtask, number, answer in (("Counting", 1, "(B)"), ("Relative_Depth", 3, "hidden")):
            write_parquet(f"copy/{subtask}/val-00000-of-00001.parquet", [blink_row(subtask, number, answer)])
        configs = [
            {"config_name": name, "data_files": [{"split": "val", "path": f"{name}/val-*"}]}
            for name in ("Counting", "Relative_Depth")
        ]
        write("copy/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
        question = "Two points are marked. Which?"
        return {"subsets": ["counting", "Relative Depth"]}, {
            ((png(11),), question, ("B", "A"), ("B",), "Counting"),
            ((png(31), png(32), png(33)), question, ("B", "A"), (), "Relative_Depth"),
        }
    fields, expected = {
        "chartqa": (
            {"query": "Code?", "label": ["007"], "human_or_machine": 1},
            ("Code?", (), ("007",), "augmented"),
        ),
        "flickr8k": (
            {f"caption_{n}": f"c{n}" for n in range(5)},
            ("", (), ("c0", "c1", "c2", "c3", "c4"), ""),
        ),
        "m3cot": (
            {
                "context": "Given.",
                "question": "Which?",
                "choices": ["B", "A"],
                "answer": "A",
                "topic": "algebra",
            },
            ("Given.\nWhich?", ("B", "A"), ("A",), "algebra"),
        ),
    }[format]
    for split, numbers in (("test", (0, 1)), ("train", (1, 2, 3)), ("validation", (4,))):
        rows = [{"id": f"{split}{number}", "image": image(number), **fields} for number in numbers]
        write_parquet(f"copy/data/{split}-00000-of-00001-5f3a.parquet", rows)
    return {}, {((png(number),), *expected) for number in (0, 1)}


def contents(drawn):
    return {(s.images, s.question, s.choices, s.truth, s.subset) for s in drawn}


@pytest.fixture
def hub_calls(tmp_path, monkeypatch):
    """Serves every Hub id from the folder `copy`, through the real `datasets`."""
    import datasets

    calls, load = [], datasets.load_dataset

    def from_copy(name, config, revision, cache_dir):
        calls.append((name, revision))
        return load(str(tmp_path / "copy"), config, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", from_copy)
    return calls


def test_offline_a_revision_is_its_own_copy_or_is_refused(tmp_path, monkeypatch):
    import datasets

    load = datasets.load_dataset

    def download(name, config, revision, cache_dir=tmp_path / "cache"):
        """Leaves in the cache what a download of owner/name would."""
        write_parquet(f"{revision}/name/test.parquet", [{"image": png(0), "query": f"In {revision}?", "label": ["1"]}])
        load(
            str(tmp_path / str(revision) / "name"), cache_dir=str(tmp_path / "built"), download_mode="force_redownload"
        )
        shutil.copytree(tmp_path / "built/name", Path(cache_dir, "owner___name"), dirs_exist_ok=True)
        shutil.rmtree(tmp_path / "built")
        return load(name, config, revision=revision, cache_dir=str(cache_dir))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    copies = {revision: entry("chartqa", "owner/name", revision=revision) for revision in (None, "v1", "refs/pr/2")}
    with monkeypatch.context() as online:
        online.setattr(datasets, "load_dataset", download)
        for dataset in copies.values():
            prefetch(dataset)
    for revision, dataset in copies.items():
        assert samples(dataset)[0].question == f"In {revision}?"
    message = refusal(entry("chartqa", "owner/name", revision="v9"))
    assert "its revision 'v9'" in message and "visual-depth prefetch" in message


@pytest.mark.parametrize("format", ["blink", "chartqa", "flickr8k", "m3cot"])
def test_the_hub_and_a_local_copy_give_the_same_samples(format, hub_calls):
    keys, expected = hub_layout(format)
    local, hub = entry(format, "copy", **keys), entry(format, "owner/name", revision="v1", **keys)
    assert contents(samples(local)) == expected
    prefetch(local)
    assert not hub_calls
    prefetch(hub)
    assert set(hub_calls) == {("owner/name", "v1")}

    assert samples(hub) == samples(local)
    training = samples(hub, "training")
    assert training == samples(local, "training")
    assert {sample.images for sample in training} == (set() if format == "blink" else {(png(2),), (png(3),)})
    overview = survey(hub, 0)
    scored = [sample for sample in samples(hub) if sample.truth]
    assert overview.images == survey(local, 0).images == len({sample.image_key for sample in scored if sample.images})
    assert (overview.evaluation, overview.training, overview.files, overview.hub) == (
        2,
        len(training),
        [],
        True,
    )


def test_a_stated_size_spares_the_download_and_is_checked_later(hub_calls):
    hub_layout("chartqa")
    for dataset, expected in [
        (entry("chartqa", size=2500), ("short", 2500, 28_299)),
        (entry("chartqa", size=2500, limit=9, train_limit=4), ("short", 9, 4)),
        (entry("blink", limit=9, task="caption", subsets="Counting"), ("caption", 9, 0)),
    ]:
        overview = survey(dataset, 0)
        assert (overview.task, overview.evaluation, overview.training) == expected
    assert "the nearest is 'Counting'" in refusal(entry("blink", limit=9, subsets="Count"))
    assert "needs options" in refusal(entry("flickr8k", limit=9, task="choice"))
    assert not hub_calls
    assert "`size` is 2500, but the source has 2" in refusal(entry("chartqa", size=2500), check_samples)


@pytest.mark.parametrize("source", ["./a/b", "/no/such", "~/no-such-folder", "blink", "a/b/c", "a/b.zip", "data/b"])
def test_a_missing_path_is_not_looked_up_on_the_hub(source, hub_calls):
    Path("data").mkdir()
    assert "does not exist" in refusal(entry("blink", source))
    assert not hub_calls


def test_a_hub_failure_is_a_message(hub_calls):
    assert "'owner/name' is no local folder, and the Hub did not" in refusal(entry("chartqa", "owner/name"))


@pytest.mark.parametrize("format", ["blink", "chartqa", "flickr8k", "m3cot"])
def test_a_folder_in_another_layout_is_refused(format):
    write("other/a.png", png(0))
    assert "other is not " in refusal(entry(format, "other"))


def test_another_task_keeps_the_images():
    hub_layout("blink")
    asked, captioned, short = (samples(entry("blink", "copy", task=task)) for task in (None, "caption", "short"))
    assert [sample.images for sample in captioned] == [sample.images for sample in asked]
    assert {(sample.question, sample.choices, sample.truth) for sample in captioned} == {("", (), ())}
    assert {(sample.choices, sample.truth) for sample in short} == {((), ("A",)), ((), ())}


def test_chartqa_as_released():
    for number, (split, subset) in enumerate([("test", "human"), ("test", "augmented"), ("train", "human")]):
        write(f"qa/{split}/png/{number}.png", png(number))
        row = {"imgname": f"{number}.png", "query": "When?", "label": "['1', '2']"}
        write(f"qa/{split}/{split}_{subset}.json", json.dumps([row]))
    dataset = entry("chartqa", "qa", subsets="human")
    assert contents(samples(dataset)) == {((png(0),), "When?", (), ("['1', '2']",), "human")}
    assert [sample.images for sample in samples(dataset, "training")] == [(png(2),)]
    assert not any("train" in path.parts for path in survey(dataset, 0).files)


def test_flickr8k_as_released():
    for number, name in enumerate("abc"):
        write(f"f/Flickr8k_Dataset/Flicker8k_Dataset/{name}.jpg", png(number))
    write("f/text/Flickr8k.token.txt", 'a.jpg#0\t"Hi" , a dog .\na.jpg#1\tA pup\nb.jpg#0\tB\nc.jpg#0\tC\n')
    write("f/text/Flickr_8k.testImages.txt", "a.jpg\n")
    write("f/text/Flickr_8k.trainImages.txt", "b.jpg\n")
    assert contents(samples(entry("flickr8k", "f"))) == {((png(0),), "", (), ('"Hi" , a dog .', "A pup"), "")}
    assert list(by_id(entry("flickr8k", "f"), "training")) == ["b.jpg"]


def test_flickr8k_as_on_kaggle():
    write("f/Images/a.jpg", png(0))
    write("f/captions.txt", 'image,caption\na.jpg,"A dog , ""Rex"" ."\na.jpg,A pup\n')
    assert contents(samples(entry("flickr8k", "f"))) == {((png(0),), "", (), ('A dog , "Rex" .', "A pup"), "")}


def test_m3cot_as_json_lines():
    row = {"context": "", "question": "?", "choices": ["x", "y"], "answer": "B", "topic": "theory"}
    rows = [
        {"id": "named", "image": "data/images/q.png"},
        {"id": "by-id", "image_id": "5"},
        {"id": "none", "image": None},
    ]
    write("m/data/images/q.png", png(0))
    write("m/data/images/by-id.png", png(1))
    write("m/data/test.jsonl", "\n".join(json.dumps(row | more) for more in rows))
    found = {name: sample.images for name, sample in by_id(entry("m3cot", "m")).items()}
    assert found == {"named": (png(0),), "by-id": (png(1),), "none": ()}


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the samples of the real datasets")
@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("blink", ("choice", 72, 0)),
        ("chartqa", ("short", 46, 60)),
        ("flickr8k", ("caption", 34, 122)),
        ("flickr8k-kaggle", ("caption", 6, 0)),
        ("m3cot", ("choice", 48, 0)),
    ],
)
def test_samples_of_the_real_datasets(folder, expected):
    dataset = entry(folder.removesuffix("-kaggle"), REAL / folder)
    overview = survey(dataset, 0)
    assert (overview.task, overview.evaluation, overview.training) == expected
    assert all(sample.images and sample.truth for sample in samples(dataset))
    check_samples(dataset, 0)
