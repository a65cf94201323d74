"""Whether a stored result is what today's config, data and weights would give, told from its footer alone.

Neither dates nor Snakemake's own records count, so a results folder can be moved or copied.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import pyarrow.parquet as pq

from visual_depth.errors import InputError
from visual_depth.spec.jobs import Shard
from visual_depth.store import parquet
from visual_depth.store.job import Job, stored_settings
from visual_depth.store.versions import RULE_VERSIONS, known_fault
from visual_depth.study.jobs import Jobs

# What each rule's `fingerprint` is of.
FINGERPRINTED = {"model": "the weights", "samples": "the data", "score": "the embedder"}
FINGERPRINTED |= dict.fromkeys(["recommendation", "best_setting"], "the metric")


class Freshness:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._reasons: dict[str, str | None] = {}
        self._footer = cache(self._read_footer)

    def why_outdated(self, path: str) -> str | None:
        """None if the job that makes `path` need not run."""
        if path not in self._reasons:
            job = self._jobs.making(path)
            self._reasons |= dict.fromkeys(job.outputs.values(), next(self._faults(job), None))
        return self._reasons[path]

    def is_settled(self, job: Job[Any]) -> bool:
        """Whether nothing calls for `job`: it is up to date, or its activations were measured and deleted."""
        path = next(iter(job.outputs.values()))
        if job.rule == "activations" and not job.output().exists():
            path = path.replace("activations", "measurements", 1)
        return not self.why_outdated(path)

    def _faults(self, job: Job[Any]) -> Iterator[str]:
        for path in job.outputs.values():
            if not (job.root / path).exists():
                yield f"{path} does not exist"
            elif path.endswith(".parquet"):
                footer = self._footer(path)
                yield from self._differences(job, footer) if footer else [f"{path} cannot be read"]

    def _differences(self, job: Job[Any], footer: parquet.Footer) -> Iterator[str]:
        provenance = footer.provenance
        if provenance["stage_version"] != RULE_VERSIONS[job.rule]:
            yield f"it was made by version {provenance['stage_version']} of {job.rule}"
        if fault := known_fault(provenance):
            yield fault
        if (stored := stored_settings(footer)) != job.settings:
            keys = list(_changed_keys(stored.model_dump() if stored else {}, job.settings.model_dump()))
            named = (FINGERPRINTED[job.rule] if key == "fingerprint" else f"`{key}`" for key in keys)
            yield f"{', '.join(named) or 'its settings'} changed"
        for path in sorted(provenance["inputs"].keys() ^ set(job.all_inputs)):
            yield f"{path} is {'no longer' if path in provenance['inputs'] else 'now'} among its inputs"
        for path in job.all_inputs:
            if job.rule == "geometry" and not (job.root / path).exists():
                yield from self._without_activations(self._jobs.making(path), job, provenance)
            elif self.why_outdated(path):
                yield f"{path} is outdated"
            elif self._stored(path).checksum != provenance["inputs"][path]:
                yield f"{path} has changed"

    def _without_activations(self, gone: Job[Shard], job: Job[Any], provenance: Mapping[str, Any]) -> Iterator[str]:
        """Activations are large, and may be deleted once measured. Their measurements say what they were made of."""
        for path in gone.all_inputs:
            if self.why_outdated(path):
                yield f"{path} is outdated"
        model, loading = gone.settings.model, gone.settings.loading
        (card,), (samples,) = gone.inputs["models"], gone.inputs["samples"]
        expected = self._stored(card).provenance["models"][model] | {
            key: value for key, value in vars(loading).items() if key != "device" and value != "auto"
        }
        ran_as = provenance["models"].get(model, {})
        if any(ran_as.get(key) != value for key, value in expected.items()):
            yield "the model changed"
        if provenance["datasets"] != self._stored(samples).provenance["datasets"]:
            yield "the data changed"
        measured, drawn = (
            pq.read_table(path, columns=["sample"])["sample"] for path in (job.output(), job.root / samples)
        )
        if set(measured.unique().to_pylist()) != set(drawn.to_pylist()[slice(*gone.settings.samples)]):
            yield "it holds other samples"

    def _stored(self, path: str) -> parquet.Footer:
        footer = self._footer(path)
        assert footer, "only asked of a file that is up to date"
        return footer

    def _read_footer(self, path: str) -> parquet.Footer | None:
        try:
            footer = parquet.read_footer(self._jobs.root / path)
        except InputError:
            return None
        if footer.provenance["format_version"] > parquet.FORMAT_VERSION:
            raise InputError(f"{self._jobs.root / path} was written by a newer visual-depth: upgrade to use it")
        return footer


def _changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key, value in now.items():
        if key in ("entry", "loading") and key in before:
            yield from _changed_keys(before[key], value)
        elif key in before and before[key] != value:
            yield key
