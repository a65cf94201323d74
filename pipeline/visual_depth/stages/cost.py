"""What each cut costs: FLOPs and cache from real token counts, and latency measured one cut at a time."""

from collections import Counter
from functools import partial
from itertools import islice
from statistics import fmean

import pyarrow.parquet as pq
import torch

from visual_depth.engine.counting import count_flops
from visual_depth.engine.meter import measure_cut, timed
from visual_depth.stages.cases import Case
from visual_depth.stages.job import Job
from visual_depth.stages.question import Question
from visual_depth.stages.shard import Shard
from visual_depth.store import parquet
from visual_depth.store.parquet import Row
from visual_depth.tasks.prompts import FORMS

# (image tokens, text tokens, new tokens), and how many samples have them.
TokenCounts = Counter[tuple[int, int, int]]
TIMED_REPEATS = 2


def run(job: Job) -> None:
    shard, settings = Shard(job), job.settings
    form = FORMS[settings["task"]][0]
    counts = _token_counts(job, form)
    with_images = (case for case in map(shard.cases.__getitem__, shard.cases.indices) if case.sample.images)
    cases: list[Case] = list(islice(with_images, settings["timed_samples"])) or [shard.cases[0]]
    questions = [Question(shard, case, form) for case in cases]

    pair = {key: settings[key] for key in ("model", "dataset", "task")}
    shared = pair | _vision(questions[0], counts) | {"n": counts.total()}
    timed_cuts = {0, *settings["cuts"], shard.vlm.layers}
    rows = [
        shared | {"cut": cut} | _counted(shard, counts, cut) | (_latency(questions, cut) if cut in timed_cuts else {})
        for cut in range(shard.vlm.layers + 1)
    ]
    parquet.write(job.outputs[0], "cost", [rows], shard.model.provenance)


def _token_counts(job: Job, form: str) -> TokenCounts:
    """Base's, at every cut: a cut that merely says less is no cheaper to run."""
    columns, base = (
        ["image_tokens", "text_tokens", "new_tokens"],
        [("control", "=", "base"), ("form", "=", form)],
    )
    tables = (pq.read_table(path, columns=columns, filters=base) for path in job.paths("generations/*/*/*/*"))
    return Counter(tuple(row.values()) for table in tables for row in table.to_pylist())


def _counted(shard: Shard, counts: TokenCounts, cut: int) -> Row:
    shape, weights = shard.vlm.decoder.shape, list(counts.values())
    flops = [shape.flops(image + text, text, cut, new) for image, text, new in counts]
    cached = [shape.cached_values(image + text, text, cut) for image, text, _ in counts]
    return {
        "prefill_gflops": fmean([each.prefill for each in flops], weights) / 1e9,
        "decode_gflops": fmean([each.decode for each in flops], weights) / 1e9,
        "cache_bytes": fmean(cached, weights) * shard.vlm.model.dtype.itemsize,
        "new_tokens": fmean([new for _, _, new in counts], weights),
    }


def _vision(question: Question, counts: TokenCounts) -> Row:
    """Counted and timed on one sample, and scaled to the mean number of image tokens."""
    if not question.case.images:
        return {"vision_gflops": 0.0, "vision_ms": 0.0}
    encoder = question.shard.vlm.encoder
    see = partial(encoder.see, encoder.process(question.case.images, *question.wording))
    with torch.no_grad():
        flops = count_flops(see)
    with torch.inference_mode():
        milliseconds = min(timed(see)[1] for _ in range(TIMED_REPEATS))
    scale = fmean([image for image, _, _ in counts], list(counts.values())) / question.prompt.image_tokens
    return {"vision_gflops": flops * scale / 1e9, "vision_ms": milliseconds * scale}


def _latency(questions: list[Question], cut: int) -> Row:
    """For each sample the fastest of a few repeats, which leaves out warming up."""
    repeats = [[measure_cut(each.shard.vlm, each.prompt, cut) for _ in range(TIMED_REPEATS)] for each in questions]
    return {
        "first_token_ms": fmean(min(cost.first_token_ms for cost in costs) for costs in repeats),
        "token_ms": fmean(min(cost.token_ms for cost in costs) for costs in repeats),
    }
