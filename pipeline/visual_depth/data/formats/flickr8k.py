"""Reads Flickr8k, as on the Hub, as released (`Flickr8k.token.txt` and split lists) or as on Kaggle."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from visual_depth.config.entries import Dataset
from visual_depth.data import cells
from visual_depth.data.image_refs import image_file
from visual_depth.data.origins import Hub, Origin, split_tables
from visual_depth.data.records import Listing, Part, Record, TableRow, read_part
from visual_depth.data.rows import open_text
from visual_depth.errors import Faults, InputError

# The release's archive really spells it "Flicker".
IMAGE_FOLDERS = ("Flicker8k_Dataset", "Flickr8k_Dataset", "Images", "images")


def read(origin: Origin, dataset: Dataset) -> Listing:
    if (tables := split_tables(origin, "test")) or isinstance(origin, Hub):
        return Listing(
            read_part(tables, partial(_from_hub, "test")),
            lambda: read_part(split_tables(origin, "train"), partial(_from_hub, "train")),
        )
    captions, photos = _find(origin, "Flickr8k.token.txt", "captions.txt"), _find(origin, *IMAGE_FOLDERS)
    if not captions or not photos:
        raise InputError(
            f"{origin} is not Flickr8k: it needs Flickr8k.token.txt and Flicker8k_Dataset/, "
            "captions.txt and Images/, or data/test-*.parquet"
        )
    part = partial(_part, captions, _read_captions(captions), photos)
    test, train = (_find(origin, f"Flickr_8k.{split}Images.txt") for split in ("test", "train"))
    if train and not test:
        raise InputError(f"{origin} has a list of training images, but no Flickr_8k.testImages.txt")
    return Listing(part(test), partial(part, train)) if train else Listing(part(test))


def _from_hub(split: str, row: TableRow) -> Record:
    row.required("image")
    captions = cells.texts([row.cells.get(f"caption_{number}") for number in range(5)])
    return Record(f"{split}-{row.position}", row.where, row.images("image"), captions=captions)


def _find(folder: Path, *names: str) -> Path | None:
    """Returns the first of these names that exists in the folder or one level down, where the archives unpack."""
    inner = sorted(path for path in folder.glob("*/") if not path.name.startswith((".", "__MACOSX")))
    return next((path for name in names for parent in (folder, *inner) if (path := parent / name).exists()), None)


def _lines(path: Path) -> list[tuple[str, str]]:
    with open_text(path) as file:
        return [(f"{path}, row {number}", line.strip()) for number, line in enumerate(file, 1) if line.strip()]


def _read_captions(path: Path) -> dict[str, list[str]]:
    """Reads each image's captions. Lines are `name#0<tab>caption` in the release, and CSV under a header on Kaggle."""
    captions = defaultdict(list)
    with Faults() as faults:
        for where, line in _lines(path):
            name, _, caption = line.partition("\t" if "\t" in line else ",")
            if "\t" not in line and len(caption) > 1 and caption[0] == caption[-1] == '"':
                caption = caption[1:-1].replace('""', '"')
            with faults.at(where):
                if not caption:
                    raise InputError("expected an image's name, a tab or a comma, and a caption")
            # The release captions one photo that it does not include, under a name ending in ".jpg.1".
            if (name := name.partition("#")[0]).lower() != "image" and not name.endswith(".jpg.1"):
                captions[name].append(caption.strip())
    return captions


def _part(file: Path, captions: dict[str, list[str]], photos: Path, split_list: Path | None) -> Part:
    names = _lines(split_list) if split_list else [(str(file), name) for name in captions]
    records = {}
    with Faults() as faults:
        for where, name in names:
            with faults.at(where):
                image = image_file(photos, name)
                records[name] = Record(name, str(image), (image,), captions=tuple(captions.get(name, ())))
    return Part(list(records.values()), [file, split_list] if split_list else [file])
