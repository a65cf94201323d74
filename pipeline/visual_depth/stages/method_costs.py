"""What each setting costs: FLOPs from what its replies ran, and latency measured one setting at a time."""

import json
from collections import Counter, defaultdict
from itertools import islice
from statistics import fmean

import pyarrow.parquet as pq

from visual_depth.backends.engine.meter import Cost, measure
from visual_depth.backends.engine.vlm import VLM
from visual_depth.data.prompts import forms_of
from visual_depth.errors import InputError
from visual_depth.experiments.calibration import layer_order
from visual_depth.experiments.cases import StoredSamples, turn_of
from visual_depth.experiments.methods import rebuilt
from visual_depth.families.flops import Trace
from visual_depth.methods.method import Method
from visual_depth.methods.registry import as_entry, use_of
from visual_depth.names import BASE
from visual_depth.spec.jobs import Comparing, Pricing
from visual_depth.stages.busy_machine import warnings_of_timing
from visual_depth.stages.loaded_model import LoadedModel
from visual_depth.stages.progress import with_progress
from visual_depth.store import parquet
from visual_depth.store.job import Job, stored_settings
from visual_depth.store.parquet import Row

# A reply's trace and the length of base's reply to the same sample, and how many samples have them.
Runs = Counter[tuple[str, int]]


def run(job: Job[Pricing]) -> None:
    settings, draw, runs = job.settings, StoredSamples(job.input("samples")), _runs(job)
    order = layer_order(job.paths("calibration"))
    methods = {BASE: Method()} | {setting.label: rebuilt(setting, order) for setting in settings.methods}
    samples = list(islice((sample for sample in draw if sample.images), settings.timed_samples)) or [draw[0]]
    model = LoadedModel(job, draw[0])
    with warnings_of_timing(job, model.vlm.model.device) as warnings:
        timings = [
            measure(model.vlm, turn_of(sample, forms_of(sample, settings.task)[0], settings), list(methods.values()))
            for sample in with_progress(job, samples, "timed samples")
        ]

    new_tokens = fmean([length for _, length in runs[BASE]], list(runs[BASE].values()))
    rows: dict[str, Row] = {
        label: {**settings.columns, "method": type(method).__name__, "setting": label, "n": runs[label].total()}
        | _counted(model.vlm, runs[label])
        | _latency([costs[method] for costs in timings], new_tokens)
        for label, method in methods.items()
    }
    rows[BASE] |= {"method": BASE, "adapted": False}
    for setting in settings.methods:
        rows[setting.label] |= {
            "adapted": bool(setting.adapter),
            "entry": json.dumps(as_entry(methods[setting.label], use_of)),
            "sources": json.dumps(setting.sources),
            "adapter": setting.adapter and f"adapters/{settings.model}/{settings.dataset}/{setting.adapter}",
        }
    for row in rows.values():
        row["flops_saved"] = 1 - row["gflops"] / rows[BASE]["gflops"]
        row["latency_saved"] = 1 - row["latency_ms"] / rows[BASE]["latency_ms"]
    parquet.write(job.output(), "method_costs", [list(rows.values())], model.provenance | {"warnings": warnings})


def _runs(job: Job[Pricing]) -> dict[str, Runs]:
    """Each reply is priced at the length of base's: a setting that merely says less is no cheaper to run."""
    runs: dict[str, Runs] = defaultdict(Counter)
    for path in job.paths("generations"):
        made_with = stored_settings(job.footers[path])
        if not isinstance(made_with, Comparing) or made_with.methods != job.settings.methods:
            raise InputError(f"a method's code was edited after {path} was made: run again")
        rows = pq.read_table(path, columns=["sample", "control", "setting", "trace", "new_tokens"]).to_pylist()
        lengths = {row["sample"]: row["new_tokens"] for row in rows if row["control"] == BASE}
        for row in rows:
            if row["control"] in (None, BASE):
                runs[row["setting"] or BASE][row["trace"], lengths[row["sample"]]] += 1
    return runs


def _counted(vlm: VLM, runs: Runs) -> Row:
    shape, each = vlm.decoder.shape, []
    for text, new_tokens in runs:
        trace = Trace.from_json(text)
        flops = shape.reply_flops(trace, new_tokens)
        each.append(
            {f"{part}_gflops": count / 1e9 for part, count in vars(flops).items()}
            | {
                "gflops": flops.total / 1e9,
                "mean_image_tokens": fmean(trace.images),
                "cache_bytes": 2 * shape.key_width * sum(trace.keys) * vlm.model.dtype.itemsize,
            }
        )
    return {key: fmean([row[key] for row in each], list(runs.values())) for key in each[0]}


def _latency(costs: list[Cost], new_tokens: float) -> Row:
    row = {key: fmean(getattr(cost, key) for cost in costs) for key in ("vision_ms", "first_token_ms", "token_ms")}
    return row | {"latency_ms": row["vision_ms"] + row["first_token_ms"] + (new_tokens - 1) * row["token_ms"]}
