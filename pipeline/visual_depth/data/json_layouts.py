"""Where the rows are in a JSON file that is not simply a list of them."""

from collections import defaultdict
from typing import Any

from visual_depth.errors import InputError

# Lists of objects that are no rows: they belong to one row, or describe the file.
NOT_ROWS = ("messages", "conversations", "answers", "licenses", "categories")
SPLITS = ("train", "val", "dev", "test")


def listed_rows(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: rows for key, rows in document.items() if _holds_rows(rows) and key.lower() not in NOT_ROWS}
    if {"images", "annotations"} <= lists.keys():
        return _coco(lists["images"], lists["annotations"])
    if any(key.lower() in ("image", "question", "messages", "conversations") for key in document):
        return [document]
    if len(lists) == 1 and not next(iter(lists)).lower().startswith(SPLITS):
        return next(iter(lists.values()))
    if lists and all(key.lower().startswith(SPLITS) for key in lists):
        return [{"split": key, **row} for key, rows in lists.items() for row in rows]
    if lists:
        raise InputError(f"it has rows under {' and '.join(map(repr, lists))}; keep one of these lists")
    if document and all(isinstance(row, dict) for row in document.values()):
        return [{"id": key, **row} for key, row in document.items()]
    return [document]


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _coco(images: list[dict[str, Any]], annotations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    captions = defaultdict(list)
    known = {str(image.get("id")) for image in images}
    for number, annotation in enumerate(annotations, 1):
        if "caption" not in annotation:
            raise InputError(f"annotation {number} has no `caption`; of COCO's files, only the captions are read")
        if (image_id := str(annotation.get("image_id"))) not in known:
            raise InputError(f"annotation {number} is of the image {image_id}, which `images` does not list")
        captions[image_id].append(annotation["caption"])
    return [{**image, "captions": captions[str(image.get("id"))]} for image in images]
