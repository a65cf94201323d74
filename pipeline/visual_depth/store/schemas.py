"""The columns of every kind of stored file."""

from collections.abc import Iterable

import pyarrow as pa

from visual_depth.names import MATCH_METRICS, OUTPUT_METRICS

TEXT, INT, FLOAT, BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
TEXTS = pa.list_(TEXT)

PAIR = {"model": TEXT, "dataset": TEXT, "task": TEXT}
# `image` identifies a sample's images; intervals resample it, as several questions can share one.
SAMPLE = {**PAIR, "sample": TEXT, "image": TEXT}
SUMMARY = {"metric": TEXT, "mean": FLOAT, "low": FLOAT, "high": FLOAT, "n": INT}
GAIN = {"gain": FLOAT, "gain_low": FLOAT, "gain_high": FLOAT}
TIME_SAVED = dict.fromkeys(("latency_saved", "latency_saved_low", "latency_saved_high"), FLOAT)
SETTING_COSTS = dict.fromkeys(("gflops", "flops_saved", "mean_image_tokens", "latency_ms"), FLOAT) | TIME_SAVED
# Where the layers are out of reach, these stand in for FLOPs.
BILLED = dict.fromkeys(("prompt_tokens", "output_tokens", "tokens_saved", "money", "money_saved"), FLOAT)
# What was measured with so many requests in flight.
UNDER_LOAD = {"in_flight": INT, **dict.fromkeys(("replies_per_second", "median_ms", "p95_ms"), FLOAT)}
TENSOR = {"dtype": TEXT, "tokens": INT, "width": INT, "values": pa.large_binary()}

# What tells one variant from another, in each stage that generates text.
VARIANT_KEYS = {
    "truncation": {"cut": INT},
    "substitution": {"modality": TEXT, "source": INT, "target": INT},
    "recovery": {"cut": INT, "adapted": BOOL},
    "decoding": {"cut": INT, "adapted": BOOL, "strategy": TEXT},
    "cost": {"cut": INT, "method": TEXT},
    "reasoning": {"cut": INT, "regime": TEXT, "section": TEXT},
    "methods": {"method": TEXT, "setting": TEXT, "adapted": BOOL},
}
# `control` is null for a stage's own variants, "base" for the reference, else the control's name.
ANY_VARIANT = {"control": TEXT} | {key: kind for keys in VARIANT_KEYS.values() for key, kind in keys.items()}
OUTPUT = {
    "form": TEXT,
    "repeat": INT,
    "text": TEXT,
    "token_ids": pa.list_(INT),
    "truth": TEXTS,
    "choices": TEXTS,
    "image_tokens": INT,
    "text_tokens": INT,
    "new_tokens": INT,
    "logged_limit": BOOL,
    "first_token_kl": FLOAT,
    "letter_mass": FLOAT,
    "log_probability": FLOAT,
    "failure": TEXT,
    "asks_for": TEXT,
    "image_size": pa.list_(INT),
    "image_scale": FLOAT,
    "subsets": TEXTS,
}
# A score under its plain name is against base.
SCORES = {
    "base_text": TEXT,
    "field_scores": pa.list_(pa.struct({"subset": TEXT, "score": FLOAT})),
    **dict.fromkeys(OUTPUT_METRICS, FLOAT),
    **{f"{metric}{against}": FLOAT for metric in MATCH_METRICS for against in ("", "_truth")},
}


def _each(kind: pa.DataType, *names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, kind)


def _summary_of(stage: str) -> dict[str, pa.DataType]:
    return {**PAIR, **VARIANT_KEYS[stage], "against": TEXT, **SUMMARY}


_COLUMNS = {
    "samples": {
        **_each(TEXT, "sample", "image", "subset", "question"),
        **_each(TEXTS, "choices", "truth"),
        "prompt": TEXT,
        "images": pa.list_(pa.large_binary()),
        **_each(TEXT, "group", "doc", "system", "messages"),
        "max_new_tokens": INT,
        "request": TEXT,
        "image_places": pa.list_(pa.list_(INT)),
        "field": TEXT,
    },
    "model": {"model": TEXT, "source": TEXT, "revision": TEXT, "family": TEXT, "layers": INT},
    "self_check": {"sample": TEXT, "difference": FLOAT, "tolerance": FLOAT},
    "vision": TENSOR,
    "replies": {
        "key": TEXT,
        "parts": pa.list_(pa.list_(INT)),
        "texts": TEXTS,
        **_each(INT, "image_tokens", "text_tokens"),
        "trace": TEXT,
        **_each(FLOAT, "first_token_kl", "letter_mass"),
        "log_probabilities": pa.list_(FLOAT),
        **_each(TEXT, "reads", "served_by", "failure"),
    },
    "ledger": {"json": TEXT},
    "receipt": {"file": TEXT},
    "activations": {"sample": TEXT, "image": TEXT, "modality": TEXT, "layer": INT, **TENSOR},
    "generations": {**SAMPLE, **ANY_VARIANT, **OUTPUT, "trace": TEXT},
    "scores": {**SAMPLE, **ANY_VARIANT, **OUTPUT, **SCORES},
    "loss": {"step": INT, "epoch": INT, "loss": FLOAT},
    # From here on, the files of tables/, each named after its kind.
    "geometry_samples": {**SAMPLE, "modality": TEXT, "layer": INT, "metric": TEXT, "value": FLOAT, "reason": TEXT},
    "geometry": {**PAIR, "modality": TEXT, "layer": INT, **SUMMARY},
    "stabilisation": {**PAIR, "modality": TEXT, "metric": TEXT, "layer": INT},
    "truncation": _summary_of("truncation"),
    "substitution": _summary_of("substitution"),
    "substitution_gaps": {**PAIR, "control": TEXT, "modality": TEXT, "gap": INT, "against": TEXT, **SUMMARY},
    "recovery": _summary_of("recovery") | GAIN,
    "decoding": _summary_of("decoding"),
    "reasoning": _summary_of("reasoning"),
    "frontier": _summary_of("cost"),
    "methods": _summary_of("methods") | {"retained": FLOAT, "on_frontier": BOOL, **SETTING_COSTS, **BILLED},
    "method_differences": _summary_of("methods")
    | {"gflops": FLOAT, "rival": TEXT, "rival_settings": TEXTS, "rival_shares": pa.list_(FLOAT)},
    "method_costs": {
        **PAIR,
        **VARIANT_KEYS["methods"],
        "n": INT,
        **SETTING_COSTS,
        **{f"{part}_gflops": FLOAT for part in ("vision", "scoring", "prefill", "decode")},
        **dict.fromkeys(("cache_bytes", "vision_ms", "first_token_ms", "token_ms"), FLOAT),
        "timings": INT,
        "asked_again": FLOAT,
        **dict.fromkeys(("runs_in", "entry", "sources", "adapter"), TEXT),
        **BILLED,
        "ignored": BOOL,
        **_each(FLOAT, "fastest_ms", "slowest_ms", "new_tokens"),
        "latency_source": TEXT,
        **UNDER_LOAD,
    },
    **{f"{stage}_samples": {**SAMPLE, **keys, **OUTPUT, **SCORES} for stage, keys in VARIANT_KEYS.items()},
    "controls": {**PAIR, "stage": TEXT, **ANY_VARIANT, "against": TEXT, **SUMMARY, **GAIN},
    "stability": {**PAIR, "cut": INT, "adapted": BOOL, "metric": TEXT, "cv": FLOAT},
    "cost": {
        **PAIR,
        "cut": INT,
        **_each(FLOAT, "vision_gflops", "prefill_gflops", "decode_gflops", "cache_bytes", "new_tokens"),
        "n": INT,
        **_each(FLOAT, "vision_ms", "first_token_ms", "token_ms"),
        "setting": TEXT,
        **SETTING_COSTS,
        "cache_saved": FLOAT,
        "timings": INT,
        **_each(FLOAT, "fastest_ms", "slowest_ms"),
        "latency_source": TEXT,
    },
    "recommendation": {
        **PAIR,
        "cut": INT,
        "adapted": BOOL,
        **_each(TEXT, "metric", "against"),
        **_each(FLOAT, "retained", "low"),
        "confirmed": BOOL,
        **_each(FLOAT, "flops_saved", *TIME_SAVED, "cache_saved"),
        **_each(INT, "n", "n_needed", "stabilisation_cut"),
        "stabilisation_retained": FLOAT,
        "vtw_cut": INT,
        "vtw_retained": FLOAT,
        **_each(TEXT, "note", "outcome", "explanation", "latency_source", "weak_subsets"),
    },
    "best_setting": {
        **PAIR,
        **_each(TEXT, "runs_in", "method", "setting", "metric", "against"),
        **_each(FLOAT, "retained", "low"),
        **_each(BOOL, "confirmed", "recommended"),
        **_each(FLOAT, "flops_saved", *TIME_SAVED),
        **_each(INT, "n", "n_needed"),
        "note": TEXT,
        **_each(FLOAT, "base_quality", "quality", "base_latency_ms", "latency_ms"),
        "others": TEXTS,
        **_each(FLOAT, "tokens_saved", "money_saved", "retain", "base_score"),
        **_each(TEXT, "outcome", "explanation", "latency_source", "source"),
        **_each(INT, "images", "total_images"),
        **_each(TEXT, "weak_subsets", "load"),
        **_each(FLOAT, "base_cost_of_1000", "cost_of_1000"),
    },
    "changes": {
        **PAIR,
        **_each(TEXT, "setting", "metric", "against", "sample", "subset", "base_text", "text"),
        **_each(FLOAT, "base_score", "score"),
    },
    "subsets": {
        **PAIR,
        **_each(TEXT, "setting", "metric", "against", "subset"),
        "n": INT,
        **_each(FLOAT, "base_quality", "quality", "retained", "low", "high"),
        "falls_short": BOOL,
    },
    "search": {
        **PAIR,
        "round": INT,
        **VARIANT_KEYS["methods"],
        "n": INT,
        **_each(FLOAT, "retained", "low", "high"),
        "state": TEXT,
        **_each(FLOAT, "expected_saving", "staked", "retain", "tokens_saved"),
    },
    "claims": {
        **_each(TEXT, "model", "dataset", "claim", "statistic"),
        **_each(FLOAT, "value", "low", "high"),
        "n": INT,
        **_each(TEXT, "verdict", "note"),
        "ran": BOOL,
    },
}
SCHEMAS = {kind: pa.schema(columns) for kind, columns in _COLUMNS.items()}
# A footer has the names of the config's added metrics under this key.
ADDED = "added_metrics"


def schema_of(kind: str, added_metrics: Iterable[str] = ()) -> pa.Schema:
    """Returns a kind's columns. One that holds the scores of single replies also has two for each added metric."""
    added = [name + against for name in added_metrics for against in ("", "_truth")]
    return pa.schema(_COLUMNS[kind] | _each(FLOAT, *added)) if "field_scores" in _COLUMNS[kind] else SCHEMAS[kind]
