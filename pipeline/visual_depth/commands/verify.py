"""The quality gate: runs an export beside base on new data, where it is deployed, and checks quality and speed."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
from tqdm import tqdm

from visual_depth.commands.init import recognised
from visual_depth.config import sections
from visual_depth.config.entries import Dataset
from visual_depth.config.files import checked, load_config
from visual_depth.config.servers import checked_endpoint
from visual_depth.core.ask import Candidate, ModelInfo, PromptFormat
from visual_depth.core.evaluate import evaluate
from visual_depth.core.evidence import Collector
from visual_depth.core.savings import Goal
from visual_depth.core.schedules.gate import Gate
from visual_depth.core.score import Scorer
from visual_depth.core.workload import Workload
from visual_depth.data.prompts import Wording
from visual_depth.data.sample import Sample
from visual_depth.data.sources import check_samples, read_samples, subset_sizes
from visual_depth.errors import InputError
from visual_depth.export.deployed import InProcess, OnServers
from visual_depth.export.exported import method_of
from visual_depth.export.verification import Verification, equals_base
from visual_depth.names import MATCH_METRICS
from visual_depth.scoring.conventions import FOLLOWS
from visual_depth.scoring.metric import check_metric, resolved
from visual_depth.stats.summaries import Subsets
from visual_depth.store.identity import read_record

IMAGES = 200
OF_THE_BAR = ("retain", "confidence", "every_subset", "hourly_rate")


def verify(
    folder: Path,
    data: str,
    labels: str | None,
    limit: int | None,
    minutes: float | None,
    in_flight: int | None,
    metric: str | None,
    as_json: bool,
    strict: bool,
    moved: list[str] | None,
    keys: list[str] | None,
    source: str | None,
    device: str,
    code: list[str] | None,
    **own_bar: float | None,
) -> int:
    """Returns 1 if the quality has regressed, if the setting is ignored or slower, or if `strict` and undecided."""
    record = _at_new_endpoints(read_record(folder), moved or ())
    if not (asking := record.get("asking", {})).get("task"):
        raise InputError(f"{folder} holds no dataset's prompt: export again with --dataset")
    if in_flight is not None and in_flight < 1:
        raise InputError("--in-flight is at least 1")
    checked(sections.SearchOptions, {"minutes": minutes}, "verify")
    studied = record.get("bar", {})
    bar = {key: studied.get(key) if own_bar.get(key) is None else own_bar[key] for key in OF_THE_BAR}
    goal = Goal.of(checked(sections.Recommendation, bar, "verify"))
    method, entry = method_of(record, code or ()), _dataset(data, labels, limit, asking)
    check_samples(entry, 0, ["evaluation"])
    samples = list(read_samples(entry, 0, "evaluation"))
    if asking["task"] == "benchmark":  # Its own scoring needs a study.
        samples = [replace(each, truth=(), doc=None) for each in samples]
    has_truth = any(each.truth for each in samples)
    scorer, default_metric = _scorer(entry, asking, studied, metric, has_truth)

    allowed = {endpoint: variable for variable, _, endpoint in (each.partition("=") for each in keys or ())}
    if is_served := "endpoint" in record:
        backend: OnServers | InProcess = OnServers(record, method, allowed, in_flight or 1)
    else:
        backend = InProcess(folder, record, method, source, device)
    opening = f"{method.label} beside base, on up to {len(samples):,} samples.\n{backend.place}.\n"
    print(opening, file=sys.stderr if as_json else sys.stdout, flush=True)
    prompt_format = PromptFormat("", asking["task"], Wording.of(asking), asking["max_new_tokens"])
    workload = Workload(samples, _weights(entry, samples), prompt_format, ModelInfo(backend.layers, {}), 0)
    settings, timed = {method.label: Candidate(method)}, sections.Cost().timed_samples
    collector = Collector(backend, workload, settings, scorer, timed, default_metric=default_metric)
    # A server's replies may vary, and base's own variation must not pass for a regression.
    gate = Gate(goal, ["noise_floor"] * (is_served and not has_truth), minutes)
    with tqdm(unit=" replies", leave=False, disable=None) as progress:
        backend.on_progress = progress.update
        found = Verification.of(evaluate(collector, gate), gate, collector, backend, in_flight)
    print(json.dumps(found.as_object(), indent=2) if as_json else found.in_words())
    return int(found.fails(strict))


def _at_new_endpoints(record: Any, moved: Sequence[str]) -> Any:
    """Returns the record with its servers moved. Each of `moved` is OLD=NEW, or base's new endpoint alone."""
    if moved and "endpoint" not in record:
        raise InputError("--endpoint is for the export of a served model")
    known = [name.rpartition(" at ")[2] for name in record.get("servers", ())]
    pairs = (each.split("=", 1) if "=" in each else (record["endpoint"], each) for each in moved)
    new = {checked_endpoint(old): checked_endpoint(new) for old, new in pairs}
    for old in new.keys() - set(known):
        raise InputError(f"--endpoint: the export does not use {old}, but {', '.join(known)}")

    def renamed(name: str) -> str:
        source, at, endpoint = name.rpartition(" at ")
        return source + at + new.get(endpoint, endpoint) if at else name

    def replaced(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {renamed(key): new.get(own, own) if key == "endpoint" else replaced(own) for key, own in value.items()}

    return replaced(record)


def _dataset(data: str, labels: str | None, limit: int | None, asking: Mapping[str, Any]) -> Dataset:
    """Returns the entry for `data`, which is what `init` takes, or a config, whose first dataset is used."""
    own = {key: asking[key] for key in ("task", "prompt", "template", "fields", "dpi") if key in asking}
    questions = len(fields) if isinstance(fields := asking.get("fields"), dict) else 1
    if Path(data).suffix.lower() in (".yaml", ".yml"):
        given = load_config(Path(data)).datasets[0].model_dump()
    else:
        given = recognised(data, labels) | {"name": "data"}
    return checked(Dataset, given | own | {"limit": IMAGES * questions if limit is None else limit}, "verify")


def _weights(entry: Dataset, samples: Sequence[Sample]) -> pl.DataFrame:
    """Weighs each subset back to its share of the data, since a draw takes them in turn."""
    subsets = {each.id: each.subset for each in samples}
    sizes = {"": counts} if len(counts := subset_sizes(entry, 0)) > 1 else {}
    names = pl.LazyFrame({"sample": list(subsets)}).with_columns(model=pl.lit(""), dataset=pl.lit(""))
    return Subsets({"": subsets}, sizes).weigh(names).drop("model", "dataset").collect()


def _scorer(
    entry: Dataset, asking: Mapping[str, Any], studied: Mapping[str, Any], named: str | None, has_truth: bool
) -> tuple[Scorer, str | None]:
    """Returns the scorer, and the study's metric if that suits these data too."""
    task, earlier = asking["task"], studied.get("metric")
    if not named and earlier not in (None, *MATCH_METRICS):
        raise InputError(f"the study judged by your own metric '{earlier}', and an export runs no code: give --metric")
    check_metric(named, [task])
    metric = equals_base if task == "benchmark" and not callable(resolved(named)) else resolved(named)
    embedder = studied.get("embedder", sections.Scoring().embedder)
    scorer = Scorer("data", task, metric, embedder, bool(asking["template"]), entry.format)
    is_alike = (studied.get("against") == "truth") == has_truth
    return replace(scorer, follows_the_image=asking.get(FOLLOWS, False)), earlier if is_alike else None
