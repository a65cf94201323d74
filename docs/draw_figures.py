"""Draws the manual's figures, each on a part of the study: `python docs/draw_figures.py RESULTS [NAME[=FILE]...]`."""

import sys
from pathlib import Path

import polars as pl
from PIL import Image

from visual_depth.figures.render import save
from visual_depth.paper.stages import FIGURES

WIDTH = 1800
SMALL_MODEL, CAPTIONS = pl.col("model") == "smolvlm-256m", pl.col("dataset") == "flickr8k"
PARTS = {"truncation": SMALL_MODEL, "geometry": CAPTIONS, "methods": pl.col("against") == "truth"}


def draw(results: Path, name: str, saved_as: str = "") -> None:
    tables = [pl.read_parquet(results / "tables" / f"{table}.parquet") for table in FIGURES[name].tables]
    part, path = PARTS.get(name, pl.lit(True)), Path(__file__).parent / "figures" / f"{saved_as or name}.png"
    tables = [table.filter(part) if set(part.meta.root_names()) <= set(table.columns) else table for table in tables]
    save(FIGURES[name].sheet(*tables), [path])
    # Fewer pixels and colours keep the repository small.
    picture = Image.open(path).convert("RGB")
    picture.thumbnail((WIDTH, picture.height))
    picture.quantize(method=Image.Quantize.FASTOCTREE).save(path, optimize=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in sys.argv[2:] or [name for name in FIGURES if (folder / "figures" / f"{name}.png").exists()]:
        draw(folder, *name.split("="))
