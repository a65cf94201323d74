"""Draws one figure from its tables."""

from importlib import import_module

from visual_depth.figures.sheet import save
from visual_depth.stages.job import Job

# What each figure's `sheet` takes, in order, as paths under tables/. The first part of a path is its kind.
TABLES = {
    "geometry": ("geometry", "stabilisation"),
    "substitution": ("substitution", "substitution_gaps"),
    "truncation": ("truncation", "controls/truncation"),
    "recovery": ("recovery", "controls/recovery"),
    "decoding": ("decoding", "stability"),
    "frontier": ("cost", "frontier", "recovery"),
    "reasoning": ("reasoning", "controls/reasoning"),
}


def run(job: Job) -> None:
    name = job.settings["name"]
    tables = [job.read(f"tables/{table}.parquet", table.partition("/")[0]) for table in TABLES[name]]
    save(import_module(f"visual_depth.figures.{name}").sheet(*tables), job.outputs)
