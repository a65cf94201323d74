"""The paper's study in GPU hours, from assumed rates and no measurement: `python -m benchmarks.projection`."""

import math
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from visual_depth.config.files import BUNDLE, load_config
from visual_depth.study.experiment import Shard
from visual_depth.study.study import Study
from visual_depth.workflow.jobs import Jobs
from visual_depth.workflow.resources import WEIGHTS_GB_PER_GPU, weights_gb
from visual_depth.workflow.work import TEXT_TOKENS, USUAL_IMAGE_TOKENS, WorkLeft

FLOPS_PER_SECOND = 400e12
# A decoding step waits for Python, layer by layer, whatever the batch holds.
SECONDS_PER_LAYER = 1e-3
SECONDS_TO_LOAD_A_GB = 2
NEW_TOKENS = 32
# A sample's prompt runs about this many times, with its controls.
PREFILLS = 3
ROWS_IN_A_WAVE = 512


def gpu_hours(study: Study, scratch: Path) -> Counter[str]:
    hours: Counter[str] = Counter()
    jobs = Jobs(study, scratch)
    shards = jobs.of_kind(Shard)
    for stage, name, estimate in WorkLeft(jobs, scratch).by_stage_and_model():
        model = study.models[name]
        prompt = (model.entry.image_tokens or USUAL_IMAGE_TOKENS) + TEXT_TOKENS
        samples = sum(len(range(*job.samples)) for job in shards if (job.stage, job.model) == (stage, name))
        # In passes of one token through the whole model. A substitution has a third of the layers left, on average.
        branch = prompt / 3 if stage == "substitution" else TEXT_TOKENS / 2
        passes = PREFILLS * samples * prompt + estimate.generations * (branch + NEW_TOKENS)
        if stage == "distillation":  # Backward costs as much again, with frozen weights.
            adapters = len({0, *study.cuts(name, "recovery")})
            passes += 2 * samples * prompt * study.config.recovery.epochs * adapters
        steps = NEW_TOKENS * math.ceil(estimate.generations / ROWS_IN_A_WAVE)
        weights = weights_gb(model, on_gpu=True)
        seconds = (
            2e9 * model.billions * passes / FLOPS_PER_SECOND
            + steps * model.layers * SECONDS_PER_LAYER
            + estimate.model_jobs * weights * SECONDS_TO_LOAD_A_GB
        )
        # A model on several GPUs holds them all, and uses one at a time.
        hours[stage] += math.ceil(weights / WEIGHTS_GB_PER_GPU) * seconds / 3600
    return +hours


if __name__ == "__main__":
    with TemporaryDirectory() as empty:
        projected = gpu_hours(Study(load_config(BUNDLE / "workflow/configs/paper.yaml")), Path(empty))
    for label, amount in [*projected.items(), ("total", projected.total())]:
        print(f"{label:14}{amount:6,.0f}")
