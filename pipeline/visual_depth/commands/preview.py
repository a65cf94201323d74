"""Prints each dataset's first samples as the model will get them. No weights are loaded."""

import re
from itertools import islice
from pathlib import Path
from textwrap import indent

from visual_depth.config.files import load_config
from visual_depth.data.images import open_image
from visual_depth.data.prompts import REPLY_STARTS, forms_of
from visual_depth.data.sample import Sample
from visual_depth.data.sources import read_samples
from visual_depth.errors import InputError, nearest
from visual_depth.study.sources import StudyDataset

# A terminal would act on these, where it should show them.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def preview(config: Path | None, dataset: str | None, samples: int) -> None:
    study = load_config(config)
    entries = {entry.name: entry for entry in study.datasets}
    if dataset and dataset not in entries:
        raise InputError(f"--dataset: there is no '{dataset}'; the nearest is '{nearest(dataset, entries)}'")
    if samples < 0:
        raise InputError("--samples cannot be negative")
    for name in [dataset] if dataset else entries:
        source = StudyDataset(entries[name], study.seed)
        _show(source.survey.describe(name))
        for sample in islice(read_samples(source.entry, study.seed, "evaluation"), samples):
            _show(indent(_described(sample, source), "  "))


def _show(text: str) -> None:
    print(CONTROLS.sub(lambda control: repr(control[0])[1:-1], text), end="\n\n")


def _described(sample: Sample, source: StudyDataset) -> str:
    entry, wording = source.entry, source.wording
    try:
        sizes = ["{} x {}".format(*open_image(data).size) for data in sample.images]
    except InputError as error:
        raise InputError(f"dataset '{entry.name}', sample '{sample.id}': {error}") from None
    lines = [f"Sample {sample.id}" + (f" ({sample.subset})" if sample.subset else "")]
    if wording.system:
        lines += ["  system:", _quoted(wording.system)]
    lines.append(f"  images: {', '.join(sizes) or 'none'}")
    for form in forms_of(sample, source.survey.task):
        lines += [f"  prompt ({form}):", _quoted(wording.text(sample, form))]
        if form in REPLY_STARTS:
            lines.append(f"  the reply starts with: {REPLY_STARTS[form]}")
    lines.append(f"  truth: {', '.join(map(repr, sample.truth)) or 'none'}")
    return "\n".join(lines)


def _quoted(text: str) -> str:
    return indent(text, "    | ", lambda _: True)
