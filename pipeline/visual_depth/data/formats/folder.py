"""Reads a folder of images or documents. A truth may come from a label file or from a subfolder's name."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from string import ascii_uppercase

from visual_depth.config.entries import Dataset
from visual_depth.data import cells, label_layouts, pages
from visual_depth.data.fields import with_fields
from visual_depth.data.image_refs import Page, read_file
from visual_depth.data.origins import local_path, visible_files
from visual_depth.data.records import Listing, Part, Reading, Record
from visual_depth.data.rows import as_json, open_text, parse_json
from visual_depth.errors import Faults, InputError
from visual_depth.names import SUBFOLDERS

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".jp2", ".ppm", ".pgm", ".pbm"),
    *(".heic", ".heif", *pages.SUFFIXES),
}
# Of an image's label files, the first kind counts.
LABEL_SUFFIXES = (".json", ".txt", ".md")
WHICH_CLASS = "Which of these does the image show?"


def read(folder: Path, dataset: Dataset) -> Listing:
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; format 'folder' takes a folder, and 'table' a list of images")
    files, labels = visible_files(folder), dict[Path, Path]()
    videos = [path for path in files if pages.VIDEO_NAME.search(path.name)]
    if not (images := images_among(files)):
        cause = f"only videos: {pages.NO_VIDEO}" if videos else f"no image ({', '.join(sorted(SUFFIXES))})"
        raise InputError(f"the folder {folder} holds {cause}")
    notes = [f"videos are left out ({len(videos):,}), since only images are read"] * bool(videos)
    records = list[Record]()
    with Faults() as faults:
        if dataset.labels != SUBFOLDERS and (dataset.labels or dataset.fields):
            labels = label_files(images, visible_files(local_path(dataset.labels)) if dataset.labels else files, faults)
            if dataset.labels and not labels:
                raise InputError(f"labels: no file in {dataset.labels} is named after an image, as 1.json or 1.txt")
        for path in images:
            with faults.at(str(labels.get(path, path))):
                records += _records(folder, path, labels.get(path), dataset)
        records = with_fields(records, dataset, faults)
    if dataset.labels == SUBFOLDERS:
        records = _as_classes(records, dataset)
    elif not labels and label_files(images, files, Faults()):  # They may as well be metadata.
        notes.append("the images have files of their names; `labels` or `fields` would make those the truths")
    elif dataset.task == "short" and not labels and len({record.subset for record in records}) > 1:
        notes.append(f"if the subfolders' names are the truths, say `labels: {SUBFOLDERS}`")
    return Listing(Part(records, list(labels.values())), reading=Reading(notes=notes))


def images_among(files: Sequence[Path]) -> list[Path]:
    return [path for path in files if path.suffix.lower() in SUFFIXES]


def _records(folder: Path, path: Path, label: Path | None, dataset: Dataset) -> Iterator[Record]:
    """Yields a file's record. A document that has no label, and is not asked for fields, has one for each page."""
    if not path.is_file():
        raise InputError("a broken link, or not a regular file")
    # An id is stored as text, which a name in a legacy encoding is not.
    name = os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")
    subfolder, nested, _ = name.partition("/")
    record = Record(name, str(label or path), (path,), subset=subfolder if nested else "")
    is_split = path.suffix.lower() in pages.SUFFIXES and not (dataset.labels or dataset.fields)
    if is_split and (count := pages.page_count(read_file(path))) > 1:
        for page in (Page(path, number) for number in range(1, count + 1)):
            yield replace(record, id=f"{name}#{page.number}", where=str(page), images=(page,))
    else:
        yield replace(record, answers=truths_in(label, bool(dataset.fields))) if label else record


def label_files(images: Sequence[Path], files: Sequence[Path], faults: Faults) -> dict[Path, Path]:
    """Returns each image's label file: the nearest that has its name, with or without its suffix."""
    by_key = defaultdict(list)
    for file in (file for file in files if file.suffix.lower() in LABEL_SUFFIXES):
        for place in _places(file):
            by_key[place, file.stem.casefold()].append(file)
    found, owners = dict[Path, Path](), defaultdict(list)
    for image in images if by_key else ():
        keys = product(_places(image), (image.name.casefold(), image.stem.casefold()))
        if named := next(filter(None, map(by_key.get, keys)), None):
            first, *others = sorted(named, key=lambda file: _distance(image, file))
            owners[first].append(image)
            with faults.at(str(image)):
                if others and _distance(image, others[0]) == _distance(image, first):
                    raise InputError(f"its label could be {first} or {others[0]}; name the right folder as `labels`")
    for file, own in owners.items():  # In cats/1.jpg and dogs/1.jpg, the one without a label must not take the other's.
        nearest = min(_distance(image, file) for image in own)
        found |= {image: file for image in own if _distance(image, file) == nearest}
    return found


def _places(file: Path) -> tuple[object, ...]:
    """Returns where to look for a file's partner: in its folder, in one of the same name, and anywhere."""
    return file.parent, file.parent.name, None


def _distance(image: Path, label: Path) -> tuple[int, int]:
    return LABEL_SUFFIXES.index(label.suffix.lower()), len(set(image.parent.parts) ^ set(label.parent.parts))


def truths_in(label: Path, has_fields: bool) -> tuple[str, ...]:
    with open_text(label) as file:
        text = file.read().strip()
    if label.suffix.lower() != ".json":
        return cells.texts([text])
    try:
        given = parse_json(text)
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from None
    if not isinstance(given, dict):
        return cells.texts(as_json(given) if isinstance(given, list) else given)
    if "gt_parse" in given:
        return cells.texts(next(label_layouts.donut(given)).get("ground_truth"))
    return (as_json(given),) if has_fields else cells.texts(given)


def _as_classes(records: list[Record], dataset: Dataset) -> list[Record]:
    """Makes the name of each image's folder its truth. If the classes are few enough, they are a question's options."""
    own = [Path(record.id).parent.name.replace("_", " ") for record in records]
    if "" in own:
        raise InputError(f"labels: {records[own.index('')].where} is in no subfolder, so it has no class")
    if len(classes := tuple(sorted(set(own)))) < 2:
        raise InputError(f"labels: all images are in subfolders named '{classes[0]}', and each class needs its own")
    question, has_options = "" if dataset.own_question else WHICH_CLASS, len(classes) <= len(ascii_uppercase)
    if not has_options and not (dataset.own_question and dataset.task):
        raise InputError(f"labels: {len(classes):,} classes are too many options; give `task: short` and a `prompt`")
    letters = dict(zip(classes, ascii_uppercase, strict=False)) if has_options else {}
    return [
        replace(record, question=question, choices=tuple(letters), answers=(letters.get(name, name),), subset=name)
        for record, name in zip(records, own, strict=True)
    ]
