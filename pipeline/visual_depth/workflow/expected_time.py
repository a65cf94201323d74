"""A study's expected time on this machine, in words."""

import time
from collections import defaultdict
from collections.abc import Iterator

from visual_depth.families.checkpoint import has_weights_here
from visual_depth.machine import available_memory
from visual_depth.study.study import StudyModel
from visual_depth.workflow.expected_bill import expected_bill
from visual_depth.workflow.progress import duration
from visual_depth.workflow.resources import Site, cpu_gigabytes, weights_gb
from visual_depth.workflow.work import WorkLeft

# A model up to this size is downloaded in order to be timed.
SMALL_BILLIONS = 1


def expected_time(left: WorkLeft, may_ask: bool = True) -> Iterator[str]:
    """Yields the expected time of each model. Unless it `may_ask` them, it gives only a served one's requests."""
    site, by_model = Site(local=True), defaultdict(list)
    for job, work in left.still_to_do:
        by_model[job.model].append((job, work))
    if not by_model and may_ask:
        yield "\nNo model has anything left to do."
    for name, own in by_model.items():
        model = left.study.models[name]
        if model.entry.endpoint:
            yield from expected_bill(own, left, may_ask)
        if model.entry.endpoint or not may_ask:
            continue
        if not site.gpus or model.entry.device == "cpu":
            yield f"On this machine's CPU, a job of '{name}' takes up to {cpu_gigabytes(model):.1f} GB of RAM."
        if reason := _why_not(model, site):
            yield f"Model '{name}' is not timed: {reason}."
            continue
        yield f"\nTiming '{name}' on its first samples (--no-timing skips this)..."
        began = time.perf_counter()
        from visual_depth.workflow.timing import seconds_of  # It brings torch, as a run's workers must.

        is_alone = any(job.cores == "all" and work.generations for job, work in own)
        # A job that runs alone is lent the other jobs' cores.
        start_up, at_once = time.perf_counter() - began, 1 if is_alone else site.jobs_at_once(model)
        for is_first, timings in seconds_of(own, left, site.threads(model, alone=is_alone)):
            parts: dict[str, float] = defaultdict(float)
            for part, seconds in (part for each in timings for part in each.parts.items()):
                parts[part] += seconds
            whole, more = start_up + sum(parts.values()) / at_once, sum(each.more_at_most for each in timings)
            if is_first:
                yield f"A first estimate, from base alone, is {duration(whole)}. Timing the rest; Ctrl-C skips that..."
                continue
            at_most = f" if its search confirms a setting early, and {duration(whole + more)} at most" * (more > 1)
            yield f"Expected time for '{name}' on this machine: about {duration(whole)}{at_most}."
            shares = ", ".join(f"{part} {taken / sum(parts.values()):.0%}" for part, taken in parts.items())
            yield f"  Its shares: {shares}. This is rough, and scoring and figures come on top."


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
