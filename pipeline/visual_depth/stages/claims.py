"""Writes the verdicts on the paper's claims."""

from visual_depth.paper.claims.results import Results
from visual_depth.paper.claims.table import claim_rows
from visual_depth.spec.jobs import Judging
from visual_depth.stages.subsets import subsets_of
from visual_depth.store.job import Job
from visual_depth.store.schemas import VARIANT_KEYS


def run(job: Job[Judging]) -> None:
    subsets = subsets_of(job)
    frames = {
        **{stage: subsets.weigh(job.scan(stage, "scores")) for stage in VARIANT_KEYS},
        "geometry": subsets.weigh(job.scan("geometry_samples", "geometry_samples")),
        "stabilisation": job.scan("stabilisation", "stabilisation"),
        "costs": job.scan("costs", "cost"),
        "models": job.scan("models", "model"),
    }
    results = Results(frames, job.settings.seed, job.settings.tolerance, subsets.unknown)
    job.write(job.output(), "claims", [claim_rows(results)])
