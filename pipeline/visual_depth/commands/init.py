"""Writes a config: the demo's, the paper's, or a short one for a user's model and data, whose format it recognises."""

import re
import unicodedata
from pathlib import Path
from shlex import quote
from typing import Any

import yaml

from visual_depth.config.entries import Dataset, Model
from visual_depth.config.files import DEMO, PAPER, checked, load_config
from visual_depth.data.benchmarks import CHECKED
from visual_depth.data.fields import VALUE_ALONE, prompt_for_json, question_for
from visual_depth.data.formats.folder import images_among
from visual_depth.data.origins import local_path, visible_files
from visual_depth.data.pages import NO_VIDEO, VIDEO_NAME
from visual_depth.data.rows import READERS
from visual_depth.data.sources import PUBLISHED, drawn_records
from visual_depth.errors import InputError
from visual_depth.study.study import StudyDataset, StudyModel

LIMIT = 1000
FEWEST_BILLIONS_FOR_JSON = 1.5
LABELS_READ = 200
SHORT = """\
models: [{model}]
datasets:
  - {dataset}
    limit: {limit}  # the most samples that the search may use
    stages: [methods]
search: {{}}  # searches every built-in method that suits the model; {{minutes: 60}} would stop it in an hour
recommendation: {{retain: 0.95}}  # the share of the unchanged model's quality to keep
"""
# Files that only one public dataset has.
IDENTIFYING_FILES = {
    "chartqa": ("test/test_human.json", "test/test_augmented.json", "ChartQA Dataset/test"),
    "flickr8k": ("Flickr8k.token.txt", "*/Flickr8k.token.txt"),
    "blink": tuple(f"{subset}/val-*.parquet" for subset in PUBLISHED["blink"].subsets or ()),
}


def init(
    path: Path,
    model: str | None,
    data: str | None,
    paper: bool,
    endpoint: str | None = None,
    api_key_env: str | None = None,
    fields: list[str] | None = None,
    ask: str | None = None,
    labels: str | None = None,
) -> None:
    if path.exists():
        raise InputError(f"{path} exists already: name another file")
    option = f"--config {quote(str(path))}"
    if all(each is None for each in (model, data, endpoint, fields, labels)):
        path.write_bytes((PAPER if paper else DEMO).read_bytes())
        print(f"Wrote {path}. Edit it, then: visual-depth run {option}")
        return
    if paper:
        raise InputError("--paper writes the paper's own models and datasets: leave out --model and --data")
    if not (model and data):
        raise InputError("give both --model and --data, or neither for the demo's config")

    if ask and fields is None:
        raise InputError("--ask says how the --fields are asked for: give those too")

    dataset, entry = recognised(data, labels), {"name": _name(Path(model).resolve().name, "model"), "source": model}
    dataset["name"] = _name(dataset["name"], "data")
    entry |= {key: value for key, value in (("endpoint", endpoint), ("api_key_env", api_key_env)) if value}
    (studied := StudyModel(checked(Model, entry, "init"))).check_against_checkpoint()
    if fields is not None:
        is_small = not ask and not endpoint and studied.billions < FEWEST_BILLIONS_FOR_JSON
        dataset |= _asking_for(fields, dataset, in_turn=is_small or ask == "each")
        if is_small:
            print("A model this small seldom writes JSON, so it is asked for each field in turn; see --ask.")
    path.write_text(SHORT.format(model=_yaml(entry, True), dataset=_yaml(dataset, False), limit=LIMIT), "utf-8")
    print(f"Wrote {path}.")
    # After writing it, since what a reader asks for, such as `columns:`, goes into that file.
    config = load_config(path)
    survey = StudyDataset(config.datasets[0], config.seed).survey
    print(survey.describe(dataset["name"]))
    steps = {"preview": "the first samples, as the model gets them", "plan": "the time that it will take"}
    print("Next:", *(f"  visual-depth {step} {option}   # {what}" for step, what in steps.items()), sep="\n")
    print(f"  visual-depth run {option}")


def _asking_for(given: list[str], dataset: dict[str, Any], in_turn: bool) -> dict[str, Any]:
    """Returns the keys that have a dataset ask for these fields. It reads the labels, for the shape of their values."""
    fields = list(dict.fromkeys(filter(None, (name.strip() for each in given for name in each.split(",")))))
    if not fields:
        raise InputError("--fields takes the names of the fields, as in `--fields total date`")
    if in_turn:
        return {"fields": {field: question_for(field) for field in fields}, "prompt": VALUE_ALONE}
    entry = checked(Dataset, dataset | {"fields": fields, "prompt": prompt_for_json(fields)}, "init")
    truths = [truth for record in drawn_records(entry, 0)[:LABELS_READ] for truth in record.answers]
    return {"fields": fields, "prompt": prompt_for_json(fields, truths)}


def _name(text: str, otherwise: str) -> str:
    """Returns the text as a name that is safe for a folder, or `otherwise` if nothing is left of it."""
    letters = (each if each.isalnum() or unicodedata.category(each)[0] == "M" or each in "._" else " " for each in text)
    return re.sub(r"^\W+", "", "-".join("".join(letters).lower().split()))[:60] or otherwise


def _yaml(entry: dict[str, Any], on_one_line: bool) -> str:
    text = yaml.safe_dump(entry, default_flow_style=on_one_line, sort_keys=False, allow_unicode=True, width=2**20)
    return text.strip().replace("\n", "\n    ")


def recognised(data: str, labels: str | None = None) -> dict[str, Any]:
    """Returns the `name`, `format` and `source` of a file, a folder, or a public dataset's or benchmark's name."""
    if not Path(data).exists():
        if data.lower() in CHECKED:
            return {"name": data.lower(), "format": "lmms-eval"}
        for format, published in PUBLISHED.items():
            if data.lower() in (format, published.hub_id.lower()):
                return {"name": format, "format": format}
    path = local_path(data)
    if labels:
        return {"name": path.resolve().name, "format": "folder", "source": data, "labels": labels}
    if VIDEO_NAME.search(path.name):
        raise InputError(f"{data} is a video: {NO_VIDEO}")
    if not path.is_dir():
        return {"name": path.stem, "format": "table", "source": data}
    name = path.resolve().name
    for known, patterns in IDENTIFYING_FILES.items():
        if any(any(path.glob(pattern)) for pattern in patterns):
            return {"name": name, "format": known, "source": data}
    if (path / "captions.txt").is_file() and (path / "Images").is_dir():
        return {"name": name, "format": "flickr8k", "source": data}
    if not (tables := _tables_in(path)):
        return {"name": name, "format": "folder", "source": data}
    if len(tables) > 1:
        names = ", ".join(str(table) for table in tables[:10])
        raise InputError(f"{data} holds {len(tables)} tables ({names}): give --data the one with your questions")
    return {"name": name, "format": "table", "source": str(data / tables[0])}


def _tables_in(folder: Path) -> list[Path]:
    """Returns the tables at a folder's top, or else one level down, but for notes and for single images' labels."""
    images = {name.casefold() for file in images_among(visible_files(folder)) for name in (file.stem, file.name)}
    for pattern in ("[!.~]*", "[!.]*/[!.~]*"):
        files = (file for file in sorted(folder.glob(pattern)) if file.suffix.lower() in READERS.keys() - {".txt"})
        if tables := [file.relative_to(folder) for file in files if file.stem.casefold() not in images]:
            return tables
    return []
