"""Which format reads what a user points at."""

from pathlib import Path

from visual_depth.data.benchmarks.definition import CHECKED
from visual_depth.data.origins import local_path
from visual_depth.data.rows import READERS
from visual_depth.data.sources import PUBLISHED
from visual_depth.errors import InputError

# Files that only one public dataset has.
LANDMARKS = {
    "chartqa": ("test/test_human.json", "test/test_augmented.json", "ChartQA Dataset/test"),
    "flickr8k": ("Flickr8k.token.txt", "*/Flickr8k.token.txt"),
    "blink": tuple(f"{subset}/val-*.parquet" for subset in PUBLISHED["blink"].subsets or ()),
}


def recognised(data: str) -> dict[str, str]:
    """The `name`, `format` and `source` of a file, a folder, or a public dataset's or benchmark's name."""
    if not Path(data).exists():
        if data.lower() in CHECKED:
            return {"name": data.lower(), "format": "lmms-eval"}
        for format, published in PUBLISHED.items():
            if data.lower() in (format, published.hub_id.lower()):
                return {"name": format, "format": format}
    path = local_path(data)
    if not path.is_dir():
        return {"name": path.stem, "format": "table", "source": data}
    name = path.resolve().name
    for known, patterns in LANDMARKS.items():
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
    """Those at its top, or failing that one level down. A .txt file there is likelier to be a note."""
    for pattern in ("[!.~]*", "[!.]*/[!.~]*"):
        files = (file for file in sorted(folder.glob(pattern)) if file.suffix.lower() in READERS.keys() - {".txt"})
        if tables := [file.relative_to(folder) for file in files]:
            return tables
    return []
