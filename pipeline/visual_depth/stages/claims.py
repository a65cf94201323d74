"""Writes the verdicts on the paper's claims."""

from visual_depth.stages.job import Job
from visual_depth.stages.subsets import subsets_of
from visual_depth.store.schemas import VARIANT_KEYS
from visual_depth.verdicts.claims.results import Results
from visual_depth.verdicts.claims.table import claim_rows

INPUTS = {
    **{stage: (f"scores/{stage}/*/*", "scores") for stage in VARIANT_KEYS},
    "geometry": ("tables/geometry_samples.parquet", "geometry_samples"),
    "stabilisation": ("tables/stabilisation.parquet", "stabilisation"),
    "costs": ("costs/*/*", "cost"),
    "models": ("models/*.parquet", "model"),
}


def run(job: Job) -> None:
    frames = {name: job.scan(pattern, kind) for name, (pattern, kind) in INPUTS.items()}
    subsets = subsets_of(job)
    frames |= {name: subsets.weigh(frames[name]) for name in (*VARIANT_KEYS, "geometry")}
    results = Results(frames, job.settings["seed"], job.settings["tolerance"], subsets.unknown)
    job.write(job.outputs[0], "claims", [claim_rows(results)])
