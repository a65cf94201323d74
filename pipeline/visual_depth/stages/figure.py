"""Draws one figure from its tables."""

from importlib import import_module

from visual_depth.figures.inputs import TABLES, input_name
from visual_depth.figures.sheet import save
from visual_depth.spec.jobs import Drawing
from visual_depth.stages.progress import report
from visual_depth.store.job import Job


def run(job: Job[Drawing]) -> None:
    name = job.settings.name
    tables = [job.read(input_name(table), table.partition("/")[0]) for table in TABLES[name]]
    sheet = import_module(f"visual_depth.figures.{name}").sheet(*tables)
    warning = save(sheet, [job.output("png"), job.output("pdf")]).warning
    if warning:
        report(job, f"warning: {warning}")
    job.write_receipt(warnings=[warning] if warning else [])
