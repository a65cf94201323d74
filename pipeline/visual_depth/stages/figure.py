"""Draws one figure from its tables."""

from importlib import import_module

from visual_depth.figures.inputs import TABLES
from visual_depth.figures.sheet import save
from visual_depth.stages.job import Job


def run(job: Job) -> None:
    name = job.settings["name"]
    tables = [job.read(f"tables/{table}.parquet", table.partition("/")[0]) for table in TABLES[name]]
    save(import_module(f"visual_depth.figures.{name}").sheet(*tables), job.outputs)
