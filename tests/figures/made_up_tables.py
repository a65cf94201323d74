"""Tables in the stored schemas, with smooth made-up curves, for any number of models."""

import json
from collections import defaultdict
from itertools import combinations, product
from math import exp, sin

import polars as pl
import pyarrow as pa

from visual_depth.names import GEOMETRY_METRICS, MAIN_METRIC, MODALITIES, STRATEGIES
from visual_depth.paper.stages import FIGURES
from visual_depth.store import parquet
from visual_depth.store.schemas import SCHEMAS
from visual_depth.study import layout
from visual_depth.study.stage import Draw

DEMO = {"photos": "caption", "charts": "short", "shapes": "choice"}
OVERLAP = ["semantic_similarity", "bleu", "rouge1", "rouge2", "rougeL"]
METRICS = {"caption": OVERLAP, "short": ["exact_match"], "choice": ["choice_match", "index_answer_match"]}
LEVELS = {"no_image": 0.18, "wrong_image": 0.12, "noise_floor": 0.97, "base": 1.0}
CEILING = {"base": 1.0, "truth": 0.75}


def rise(cut, layers, lag=0.0):
    return 0.15 + 0.85 / (1 + exp(-14 * (cut / layers - 0.45 - layers / 200 - lag)))


def kind_of(table):
    return table.partition("/")[0]


def made_up(models=None, datasets=DEMO, n=8, truth=True):
    """Every table that a figure reads, by its path under tables/. `models` maps names to depths."""
    rows = defaultdict(list)
    for (model, layers), (dataset, task) in product((models or {"smolvlm-256m": 30}).items(), datasets.items()):
        pair = {"model": model, "dataset": dataset, "task": task, "n": n}
        against = ["base", "truth"] if truth else ["base"]
        for make in (_geometry, _truncation, _substitution, _recovery, _frontier, _reasoning, _methods, _search):
            for table, mean, keys in make(layers, task, against):
                spread = 0.25 * mean * abs(1 - mean) if mean <= 1 else 0.08 * mean
                rows[table].append(pair | {"mean": mean, "low": mean - spread, "high": mean + spread} | keys)
    return {
        table: pl.DataFrame(pa.Table.from_pylist(rows[table], SCHEMAS[kind_of(table)]))
        for table in [*rows, "reasoning", "controls/reasoning", "best_setting"]
    }


def _some_cuts(layers):
    return [layers // 4, layers // 2, 3 * layers // 4]


def _geometry(layers, task, against):
    for (rank, metric), (order, modality) in product(enumerate(GEOMETRY_METRICS), enumerate(MODALITIES)):
        keys = {"metric": metric, "modality": modality}
        for layer in range(layers + 1):
            value = (2 + order + sin(layer / (3 + rank)) * exp(-layer / 9) + layers / 20) * (1 + 9 * (rank % 2))
            yield "geometry", value, keys | {"layer": layer}
        yield "stabilisation", 0, keys | {"layer": layers // 3 if modality == "image" else None}


def _truncation(layers, task, against):
    for (rank, metric), side in product(enumerate(METRICS[task]), against):
        keys = {"metric": metric, "against": side}
        for cut in range(layers + 1):
            yield (
                "truncation",
                CEILING[side] * rise(cut, layers, rank / 25) ** (1 + rank / 4),
                keys | {"cut": cut},
            )
        for control, level in LEVELS.items():
            yield "controls/truncation", CEILING[side] * level, keys | {"control": control, "cut": layers}
        if task == "choice":
            yield "controls/truncation", 0.25, keys | {"control": "chance"}
    keys = {"metric": "first_token_kl", "against": "base"}
    for cut in range(layers + 1):
        yield "truncation", 3 * (1 - cut / layers) ** 4, keys | {"cut": cut}
    for control, level in LEVELS.items():
        yield "controls/truncation", 4 * (1 - level) ** 2, keys | {"control": control, "cut": layers}
    if task == "choice":
        yield "truncation", 0.9, {"metric": "letter_mass", "against": "base", "cut": layers}


def _substitution(layers, task, against):
    keys = {"metric": MAIN_METRIC[task], "against": "base"}
    states = sorted({*range(0, layers, 4), layers})
    for modality, slope in (("image", 0.2), ("text", 0.9)):
        for source, target in combinations(states, 2):
            cell = {"modality": modality, "source": source, "target": target}
            yield "substitution", 1 - slope * (target - source) / layers, keys | cell
    curves = [(None, "image", 0.2), (None, "text", 0.9), ("wrong_donor", "image", 0.6)]
    for control, modality, slope in [*curves, ("keep_last", "text", 0.4), ("keep_sink", "text", 0.75)]:
        for gap in states[1:]:
            cell = {"control": control, "modality": modality, "gap": gap}
            yield "substitution_gaps", 1 - slope * gap / layers, keys | cell


def _recovery(layers, task, against):
    for side, adapted in product(against, (False, True)):
        keys = {"metric": MAIN_METRIC[task], "against": side, "adapted": adapted}
        for cut in _some_cuts(layers):
            mean = CEILING[side] * rise(cut, layers, -0.15 * adapted)
            gain = mean - CEILING[side] * rise(cut, layers)
            paired = {"gain": gain, "gain_low": gain - 0.05, "gain_high": gain + 0.05} if adapted else {}
            yield "recovery", mean, keys | paired | {"cut": cut}
            for rank, strategy in enumerate(STRATEGIES):
                yield "decoding", mean * (1 - rank / 12), keys | {"cut": cut, "strategy": strategy}
            if side == "base":
                yield "stability", 0, keys | {"cut": cut, "cv": 0.3 - 0.1 * adapted - cut / 500}
        yield "controls/recovery", 0.15 + 0.1 * adapted, keys | {"control": "style_only", "cut": 0}
        if not adapted:
            yield "controls/recovery", CEILING[side], keys | {"control": "base", "cut": layers}


def _frontier(layers, task, against):
    for cut in range(layers + 1):
        parts = {"vision_gflops": 200.0, "prefill_gflops": 40 + cut * layers / 3, "decode_gflops": 20.0}
        yield "cost", 0, parts | {"cut": cut}
    for side, (method, lag) in product(against, {"cut": 0, "fastv": -0.3, "random": -0.22}.items()):
        for cut in _some_cuts(layers) + [0, layers] * (method == "cut"):
            keys = {"metric": MAIN_METRIC[task], "against": side, "method": method, "cut": cut}
            yield "frontier", CEILING[side] * rise(cut, layers, lag), keys


def _reasoning(layers, task, against):
    if task != "choice":
        return
    series = [("direct", "answer", "choice_match", side) for side in against]
    series += [("chain", "conclusion", "choice_match", side) for side in against]
    for section in ("summary", "caption", "reasoning"):
        series += [("chain", section, metric, "base") for metric in [*OVERLAP, "unparsed_rate"]]
    for regime, section, metric, side in series:
        keys = {"regime": regime, "section": section, "metric": metric, "against": side}
        lag = {"summary": -0.2, "caption": 0.1, "conclusion": 0.08}.get(section, 0)
        for cut in [*_some_cuts(layers), layers]:
            mean = CEILING[side] * rise(cut, layers, lag)
            yield "reasoning", (1 - mean) / 4 if metric == "unparsed_rate" else mean, keys | {"cut": cut}
        for control, level in LEVELS.items():
            yield "controls/reasoning", CEILING[side] * level, keys | {"control": control, "cut": layers}
    for side in against:
        yield "controls/reasoning", 0.25, {"control": "chance", "metric": "choice_match", "against": side}


def _methods(layers, task, against):
    settings = [("base", False, 1.0, 0), *(("Resolution", False, share, 0.1) for share in (0.25, 0.5))]
    settings += [("_Own", adapted, share, 0.3 - 0.3 * adapted) for adapted in (False, True) for share in (0.4, 0.8)]
    for method, adapted, share, lag in settings:
        keys = {
            "method": method,
            "adapted": adapted,
            "setting": f"{method}({share}, {adapted})" if share < 1 else method,
        }
        keys["entry"] = None if method == "base" else json.dumps({"use": method})
        yield "method_costs", 0, keys | {"gflops": 200 * share, "vision_gflops": 20.0, "latency_ms": 3000 * share}
        for side in against:
            scored = {"metric": MAIN_METRIC[task], "against": side}
            if method == "base":
                for control, level in LEVELS.items():
                    yield "controls/methods", CEILING[side] * level, scored | {"control": control}
            else:
                yield "methods", CEILING[side] * (share**0.5 - lag), scored | keys | {"retained": share**0.5 - lag}


def _search(layers, task, against):
    for setting, kept, state in (("Resolution(0.5)", 0.98, "confirmed"), ("_Own(0.25)", 0.4, "dropped")):
        keys = {"setting": setting, "retained": kept, "expected_saving": 1 - kept / 2, "staked": 0.1, "retain": 0.95}
        yield "search", kept, keys | {"round": 1, "n": 2, "low": 0, "high": None, "state": "racing"}
        yield "search", kept, keys | {"round": 2, "state": state}


def drawing(name, root, tables=None):
    """The figure's job, on these tables or on none."""
    names = FIGURES[name].tables if tables else ()
    for each in names:
        origin = {"models": {}, "datasets": {}}
        parquet.write(root / layout.table_path(each), kind_of(each), [tables[each].to_arrow()], origin)
    inputs = {key: [path] for key, path in layout.tables(*names).items()}
    return Draw(name=name, figure=FIGURES[name], root=root, inputs=inputs, outputs=FIGURES[name].outputs)
