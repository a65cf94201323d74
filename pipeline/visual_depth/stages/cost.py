"""What each cut costs: FLOPs and cache from real token counts, and latency measured one cut at a time."""

from collections import Counter
from functools import partial
from itertools import islice
from statistics import fmean

import pyarrow.parquet as pq
import torch

from visual_depth.backends.engine.encoder import Prompt
from visual_depth.backends.engine.instruments import count_flops, timed
from visual_depth.backends.engine.meter import TIMED_REPEATS, measure_decoder
from visual_depth.backends.engine.vlm import VLM
from visual_depth.data.prompts import forms_of
from visual_depth.experiments.cases import StoredSamples, turn_of
from visual_depth.methods.cuts import Cut
from visual_depth.requests import Turn
from visual_depth.spec.jobs import Costing
from visual_depth.stages.busy_machine import warnings_of_timing
from visual_depth.stages.loaded_model import LoadedModel
from visual_depth.store import parquet
from visual_depth.store.job import Job
from visual_depth.store.parquet import Row

# (image tokens, text tokens, new tokens), and how many samples have them.
TokenCounts = Counter[tuple[int, int, int]]


def run(job: Job[Costing]) -> None:
    settings, draw, counts = job.settings, StoredSamples(job.input("samples")), _token_counts(job)
    samples = list(islice((sample for sample in draw if sample.images), settings.timed_samples)) or [draw[0]]
    turns = [turn_of(sample, forms_of(sample, settings.task)[0], settings) for sample in samples]
    model = LoadedModel(job, draw[0])
    vlm, prompts = model.vlm, [model.vlm.encode(turn) for turn in turns]

    with warnings_of_timing(job, vlm.model.device) as warnings:
        shared = {**settings.columns, **_vision(vlm, turns[0], prompts[0], counts), "n": counts.total()}
        timings = {cut: _latency(vlm, prompts, cut) for cut in sorted({0, *settings.cuts, vlm.layers})}
    rows = [shared | {"cut": cut} | _counted(vlm, counts, cut) | timings.get(cut, {}) for cut in range(vlm.layers + 1)]
    parquet.write(job.output(), "cost", [rows], model.provenance | {"warnings": warnings})


def _token_counts(job: Job[Costing]) -> TokenCounts:
    """Base's in a sample's first form, at every cut: a cut that merely says less is no cheaper to run."""
    columns = ["image_tokens", "text_tokens", "new_tokens"]
    base = [("control", "=", "base"), ("form", "!=", "index_answer")]
    tables = (pq.read_table(path, columns=columns, filters=base) for path in job.paths("generations"))
    return Counter(tuple(row.values()) for table in tables for row in table.to_pylist())


def _counted(vlm: VLM, counts: TokenCounts, cut: int) -> Row:
    shape, weights = vlm.decoder.shape, list(counts.values())
    flops = [shape.flops(image + text, text, cut, new) for image, text, new in counts]
    cached = [shape.cached_values(image + text, text, cut) for image, text, _ in counts]
    return {
        "prefill_gflops": fmean([each.prefill for each in flops], weights) / 1e9,
        "decode_gflops": fmean([each.decode for each in flops], weights) / 1e9,
        "cache_bytes": fmean(cached, weights) * vlm.model.dtype.itemsize,
        "new_tokens": fmean([new for _, _, new in counts], weights),
    }


def _vision(vlm: VLM, turn: Turn, prompt: Prompt, counts: TokenCounts) -> Row:
    """Counted and timed on one sample, and scaled to the mean number of image tokens."""
    if not turn.images:
        return {"vision_gflops": 0.0, "vision_ms": 0.0}
    see = partial(vlm.encoder.see, vlm.chat(turn))
    with torch.no_grad():
        flops = count_flops(see)
    with torch.inference_mode():
        milliseconds = min(timed(see)[1] for _ in range(TIMED_REPEATS))
    scale = fmean([image for image, _, _ in counts], list(counts.values())) / prompt.image_tokens
    return {"vision_gflops": flops * scale / 1e9, "vision_ms": milliseconds * scale}


def _latency(vlm: VLM, prompts: list[Prompt], cut: int) -> Row:
    """For each sample the fastest of a few repeats, which leaves out warming up."""
    repeats = [[measure_decoder(vlm, prompt, Cut(cut)) for _ in range(TIMED_REPEATS)] for prompt in prompts]
    return {
        "first_token_ms": fmean(min(cost.first_token_ms for cost in costs) for costs in repeats),
        "token_ms": fmean(min(cost.token_ms for cost in costs) for costs in repeats),
    }
