"""Stores a dataset's drawn samples with their images, so that later jobs never read the source."""

from collections.abc import Iterator
from typing import Any

import pyarrow.parquet as pq
from pydantic import Field

from visual_depth.config.entries import Dataset
from visual_depth.data.prompts import forms_of, prompt_for
from visual_depth.data.sample import Sample
from visual_depth.data.sources import read_samples, subset_sizes
from visual_depth.data.stored_samples import in_row_groups
from visual_depth.files import digest_of
from visual_depth.names import Split, Task
from visual_depth.stats.summaries import Benchmark, Subsets
from visual_depth.store import parquet
from visual_depth.study import layout
from visual_depth.study.job import Job
from visual_depth.study.study import Study

# The keys of a dataset that change neither which samples are drawn nor what is stored with them.
NOT_AFFECTING_SAMPLES = {"stage_limits", "max_new_tokens", "stages"}


class Samples(Job):
    rule = "samples"
    version = 2
    fingerprinted = "the data"

    entry: Dataset
    split: Split
    task: Task
    seed: int
    fingerprint: str | None = None
    has_pdfs: bool = Field(default=False, exclude=True)

    @classmethod
    def plan(cls, study: Study, dataset: str, split: Split) -> dict[str, Any]:
        source = study.datasets[dataset]
        # Only an evaluation that takes all that training leaves depends on how much training takes.
        left_out = NOT_AFFECTING_SAMPLES | ({"train_limit"} if split == "evaluation" and source.entry.limit else set())
        if source.survey.reading.has_requests:  # The limit is written into each.
            left_out -= {"max_new_tokens"}
        return {
            "entry": Dataset(
                **source.entry.model_dump(exclude={*left_out, "template"}), template=source.wording.template
            ),
            "split": split,
            "task": source.survey.task,
            "seed": study.config.seed,
            "fingerprint": source.fingerprints[split],
            "has_pdfs": source.survey.has_pdfs,
        }

    def drawn(self) -> Iterator[Sample]:
        return read_samples(self.entry, self.seed, self.split)

    def run(self) -> None:
        dataset = self.entry
        origin = {"format": dataset.format, "source": dataset.source, "fingerprint": digest_of(self.model_dump())}
        facts: dict[str, Any] = {"datasets": {f"{dataset.name} (training)": origin}}
        if self.split == "evaluation":
            facts = {"datasets": {dataset.name: origin}, "subset_sizes": subset_sizes(dataset, self.seed)}
        groups = (
            [row | {"prompt": self._prompt(sample)} for sample, row in each] for each in in_row_groups(self.drawn())
        )
        self.write(self.output(), "samples", groups, **facts, has_pdfs=self.has_pdfs)

    def _prompt(self, sample: Sample) -> str:
        return prompt_for(sample, forms_of(sample, self.task)[0], self.entry.prompt, self.entry.template)


def subsets_of(job: Job) -> Subsets:
    """Returns the subsets of a job's datasets, read from the samples files that its scores were made from."""
    of_sample, sizes = {}, {}
    for name in sorted(job.provenance()["datasets"]):
        if not name.endswith(" (training)"):
            facts, subsets = _evaluated(job, name)
            if len(facts["subset_sizes"]) > 1:
                of_sample[name], sizes[name] = subsets, facts["subset_sizes"]
    return Subsets(of_sample, sizes)


def benchmark_of(job: Job, dataset: str) -> Benchmark | None:
    facts, subsets = _evaluated(job, dataset)
    if facts["settings"]["task"] != "benchmark":
        return None
    entry = Dataset(**facts["settings"]["entry"])
    return Benchmark(entry.benchmark_name, subsets, () if entry.subsets else list(facts["subset_sizes"]))


def _evaluated(job: Job, dataset: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the provenance of a dataset's evaluation samples, and each sample's subset."""
    path = job.root / layout.path(layout.SAMPLES, dataset=dataset, split="evaluation")
    facts, drawn = parquet.verified(path).provenance, pq.read_table(path, columns=["sample", "subset"]).to_pydict()
    return facts, dict(zip(drawn["sample"], drawn["subset"], strict=True))
