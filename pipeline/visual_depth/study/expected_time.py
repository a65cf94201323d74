"""A study's expected time on this machine, in words."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import psutil

from visual_depth.families.checkpoint import has_weights_here
from visual_depth.study.estimate import duration
from visual_depth.study.plan import Planned
from visual_depth.study.sources import StudyModel
from visual_depth.study.stock import Foresight
from visual_depth.workflow.resources import Site, weights_gb

# A model up to this size is downloaded in order to be timed.
SMALL_BILLIONS = 1


def expected_time(planned: Sequence[Planned], foresight: Foresight) -> Iterator[str]:
    site, study, by_model = Site(local=True), foresight.study, defaultdict(list)
    for each in planned:
        if each.work.new if each.work.generations else not foresight.freshness.is_settled(each.job):
            by_model[each.job.settings.model].append(each)
    if not by_model:
        yield "\nNo model has anything left to do."
    start_up = None
    for name, own in by_model.items():
        model = study.models[name]
        if reason := _why_not(model, site):
            yield f"Model '{name}' is not timed: {reason}."
            continue
        yield f"\nTiming '{name}' on its first samples (--no-timing skips this)..."
        began = time.perf_counter()
        from visual_depth.study.timing import seconds_of  # It brings torch, as each job's process must.

        start_up = start_up or time.perf_counter() - began
        seconds = list(seconds_of(own, foresight, site.threads(model), start_up))
        at_once = site.jobs_at_once(model)
        by_stage: dict[str, float] = defaultdict(float)
        for each, taken in zip(own, seconds, strict=True):
            by_stage[each.line[0]] += taken
        stages = ", ".join(f"{stage} {taken / sum(seconds):.0%}" for stage, taken in by_stage.items())
        yield f"Expected time for '{name}' on this machine: about {duration(max(*seconds, sum(seconds) / at_once))}."
        yield f"  Its shares: {stages}. This is rough, and scoring and figures come on top."


def _why_not(model: StudyModel, site: Site) -> str | None:
    entry = model.entry
    if entry.layers:
        return "its entry states `layers`, which asks for a plan without the model"
    if model.billions > SMALL_BILLIONS and not has_weights_here(entry.source, entry.revision):
        return "its weights are not here yet. Run `visual-depth prefetch` first"
    # On a CPU the weights are held twice, once packed for its kernels.
    if not site.gpus and 2 * weights_gb(model, on_gpu=False) > psutil.virtual_memory().available / 1e9:
        return "this machine has no GPU, and too little memory for it"
    return None
