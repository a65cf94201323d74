"""A study's expected time on this machine, in words."""

import time
from collections import defaultdict
from collections.abc import Iterator

from visual_depth.families.checkpoint import has_weights_here
from visual_depth.memory import available_memory
from visual_depth.study.study import StudyModel
from visual_depth.workflow.progress import duration
from visual_depth.workflow.resources import Site, weights_gb
from visual_depth.workflow.work import WorkLeft

# A model up to this size is downloaded in order to be timed.
SMALL_BILLIONS = 1


def expected_time(left: WorkLeft) -> Iterator[str]:
    site, by_model = Site(local=True), defaultdict(list)
    for job, work in left.of_model_jobs:
        if work.new if work.generations else not left.freshness.is_settled(job):
            by_model[job.model].append((job, work))
    if not by_model:
        yield "\nNo model has anything left to do."
    for name, own in by_model.items():
        model = left.study.models[name]
        if reason := _why_not(model, site):
            yield f"Model '{name}' is not timed: {reason}."
            continue
        yield f"\nTiming '{name}' on its first samples (--no-timing skips this)..."
        began = time.perf_counter()
        from visual_depth.workflow.timing import seconds_of  # It brings torch, as a run's workers must.

        timings = seconds_of(own, left, site.threads(model))
        start_up, seconds = time.perf_counter() - began, list(timings)
        by_stage: dict[str, float] = defaultdict(float)
        for (job, _), taken in zip(own, seconds, strict=True):
            by_stage[job.stage] += taken
        stages = ", ".join(f"{stage} {taken / sum(seconds):.0%}" for stage, taken in by_stage.items())
        # A job that runs alone is lent the other jobs' cores.
        whole = start_up + sum(seconds) / site.jobs_at_once(model)
        yield f"Expected time for '{name}' on this machine: about {duration(whole)}."
        yield f"  Its shares: {stages}. This is rough, and scoring and figures come on top."


def _why_not(model: StudyModel, site: Site) -> str | None:
    entry = model.entry
    if entry.layers:
        return "its entry states `layers`, which asks for a plan without the model"
    if model.billions > SMALL_BILLIONS and not has_weights_here(entry.source, entry.revision):
        return "its weights are not here yet. Run `visual-depth prefetch` first"
    # On a CPU the weights are held twice, once packed for its kernels.
    if not site.gpus and 2 * weights_gb(model, on_gpu=False) > available_memory() / 1e9:
        return "this machine has no GPU, and too little memory for it"
    return None
