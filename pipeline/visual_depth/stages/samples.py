"""Stores a dataset's drawn samples, images included, so that later jobs never read the source."""

from typing import Any

from visual_depth.data.prompts import forms_of, prompt_for
from visual_depth.data.sample import Sample
from visual_depth.data.sources import read_samples, subset_sizes
from visual_depth.files import digest_of
from visual_depth.spec.jobs import Draw
from visual_depth.store.job import Job
from visual_depth.store.parquet import Row


def run(job: Job[Draw]) -> None:
    settings, dataset = job.settings, job.settings.entry

    def row(sample: Sample) -> Row:
        prompt = prompt_for(sample, forms_of(sample, settings.task)[0], dataset.prompt, dataset.template)
        return {**vars(sample), "sample": sample.id, "image": sample.image_key, "prompt": prompt}

    origin = {"format": dataset.format, "source": dataset.source, "fingerprint": digest_of(settings.model_dump())}
    facts: dict[str, Any] = {"datasets": {f"{dataset.name} (training)": origin}}
    if settings.split == "evaluation":
        facts = {"datasets": {dataset.name: origin}, "subset_sizes": subset_sizes(dataset, settings.seed)}
    samples = read_samples(dataset, settings.seed, settings.split)
    job.write(job.output(), "samples", ([row(sample)] for sample in samples), **facts)
