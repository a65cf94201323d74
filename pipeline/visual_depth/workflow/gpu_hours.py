"""Projects a study's GPU hours from assumed rates, with no GPU and no weights."""

import math
from collections import defaultdict
from collections.abc import Iterator

from visual_depth.study.experiment import Shard
from visual_depth.study.model import OnModel
from visual_depth.study.schedules import OnSettings
from visual_depth.study.training import Distil
from visual_depth.workflow.resources import USUAL_MINUTES, Site, held_gb
from visual_depth.workflow.work import TEXT_TOKENS, USUAL_IMAGE_TOKENS, Work, WorkLeft

FLOPS_PER_SECOND = 400e12
# A decoding step waits for Python, layer by layer, whatever the batch holds.
SECONDS_PER_LAYER = 1e-3
SECONDS_TO_LOAD_A_GB = 2
SECONDS_TO_START = 20
# A sample's prompt runs about this many times, with its controls.
PREFILLS = 3
ROWS_IN_A_BATCH = 512
# Replies are taken to end after this many tokens, unless their limit is lower.
NEW_TOKENS = 32
ASSUMPTIONS = (
    f"It assumes 80 GB GPUs that reach {FLOPS_PER_SECOND / 1e12:.0f} TFLOP/s, {1000 * SECONDS_PER_LAYER:g} ms for each "
    f"layer in each decoding step,\nreplies of up to {NEW_TOKENS} tokens in batches of {ROWS_IN_A_BATCH}, "
    f"and for each job {SECONDS_TO_START} s to start and {SECONDS_TO_LOAD_A_GB} s to load each GB.\n"
    "No GPU has checked these rates, so ask for a margin, and time one shard first."
)


def gpu_hours(left: WorkLeft) -> dict[str, float]:
    """Returns the GPU hours of the work that is left, by stage."""
    hours: dict[str, float] = defaultdict(float)
    for job, work in left.still_to_do:
        model = left.study.models[job.model]
        if not model.entry.endpoint and model.entry.device != "cpu":
            # A model on several GPUs holds them all, and uses one at a time.
            gpus = Site(local=False).request(model, USUAL_MINUTES, attempt=1)["gpu"]
            hours[job.stage] += int(gpus) * _seconds(job, work, left) / 3600
    return dict(sorted(hours.items(), key=lambda each: -each[1]))


def in_words(hours: dict[str, float]) -> Iterator[str]:
    if total := sum(hours.values()):
        digits = 0 if total >= 100 else 1 if total >= 1 else 2
        parts = ", ".join(f"{stage} {amount:,.{digits}f}" for stage, amount in hours.items())
        yield f"\nOn a cluster this is projected to take {total:,.{digits}f} GPU hours: {parts}.\n{ASSUMPTIONS}"


def _seconds(job: OnModel, work: Work, left: WorkLeft) -> float:
    model, dataset = left.study.models[job.model], left.study.datasets[job.dataset]
    prompt = (model.entry.image_tokens or USUAL_IMAGE_TOKENS) + TEXT_TOKENS
    tokens, replies, batches = min(NEW_TOKENS, dataset.max_new_tokens), work.new, math.ceil(work.new / ROWS_IN_A_BATCH)
    if isinstance(job, Distil):  # With frozen weights, the backward pass costs as much as the forward one.
        prefills = 2.0 * job.epochs * dataset.survey.training
    elif isinstance(job, OnSettings):  # Most settings change the image, and so share no prefill.
        timed = 2 * left.size_of_schedule(job).timed_rounds
        prefills, batches = replies + timed, batches + timed
    elif isinstance(job, Shard):
        prefills = len(range(*job.samples)) * (PREFILLS * work.new / work.generations if work.generations else 1)
    else:  # Timed replies run one by one.
        prefills = batches = left.timed_replies(job)
    # A substitution has a third of the layers left, on average, and a cut half of them for the text alone.
    branch = prompt / 3 if job.stage == "substitution" else TEXT_TOKENS / 2
    token_passes = prefills * prompt + replies * (branch + tokens)
    return (
        2e9 * model.billions * token_passes / FLOPS_PER_SECOND
        + batches * tokens * model.layers * SECONDS_PER_LAYER
        + SECONDS_TO_START
        + held_gb(model, on_gpu=True) * SECONDS_TO_LOAD_A_GB
    )
