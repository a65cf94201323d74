"""Reads a folder of images. Its subfolders are the subsets."""

import os
from pathlib import Path

from visual_depth.config.entries import Dataset
from visual_depth.data.origins import visible_files
from visual_depth.data.records import Listing, Part, Record
from visual_depth.errors import Faults, InputError

# HEIC cannot be decoded. It is listed so that a phone's photos are reported rather than passed over.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".jp2", ".ppm", ".pgm", ".pbm", ".heic", ".heif"),
}


def read(folder: Path, dataset: Dataset) -> Listing:
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; format 'folder' takes a folder, and 'table' a list of images")
    records = []
    with Faults() as faults:
        for path in visible_files(folder):
            if path.suffix.lower() in SUFFIXES:
                # An id is stored as text, which a name in a legacy encoding is not.
                name = os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")
                subfolder, nested, _ = name.partition("/")
                records.append(Record(name, str(path), (path,), subset=subfolder if nested else ""))
                with faults.at(str(path)):
                    if not path.is_file():
                        raise InputError("a broken link, or not a regular file")
    if not records:
        raise InputError(f"the folder {folder} holds no image ({', '.join(sorted(SUFFIXES))})")
    return Listing(Part(records, []))
