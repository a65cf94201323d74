"""Times an export beside base on this machine or its servers, and compares their replies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate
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
from visual_depth.core.schedules.grid import Grid
from visual_depth.core.score import Scorer
from visual_depth.core.verdict import Verdict
from visual_depth.core.wording import speed_up
from visual_depth.core.workload import Workload
from visual_depth.data.prompts import Wording
from visual_depth.data.sample import Sample
from visual_depth.data.sources import check_samples, read_samples
from visual_depth.errors import InputError
from visual_depth.export.deployed import Deployed, InProcess, Measured, OnServers
from visual_depth.export.exported import method_of
from visual_depth.methods.method import Method
from visual_depth.names import BASE
from visual_depth.scoring.answers import normalised
from visual_depth.store.identity import read_record

HEADERS = ("", "median s", "95th percentile s", "replies a minute", "prompt tokens", "peak memory GB")


def verify(
    folder: Path,
    data: str,
    limit: int,
    moved: list[str] | None,
    keys: list[str] | None,
    source: str | None,
    device: str,
    code: list[str] | None,
) -> int:
    """Times an export beside base. It exits with 1 if the setting is ignored here, or is shown to be slower."""
    record = _at_new_endpoints(read_record(folder), moved or ())
    if not record.get("asking", {}).get("task"):
        raise InputError(f"{folder} holds no dataset's prompt: export again with --dataset")
    method, (samples, prompt_format) = method_of(record, code or ()), _samples(data, limit, record["asking"])
    allowed = {endpoint: variable for variable, _, endpoint in (each.partition("=") for each in keys or ())}
    is_served = "endpoint" in record
    backend = OnServers(record, method, allowed) if is_served else InProcess(folder, record, method, source, device)
    print(
        f"{method.label} beside base, on {len(samples):,} samples, one request at a time.\n{backend.place}.\n",
        flush=True,
    )
    workload = Workload.of(
        [replace(each, truth=()) for each in samples], prompt_format, ModelInfo(backend.layers, {}), 0
    )
    scorer = Scorer("data", prompt_format.task, equals_base, sections.Scoring().embedder)
    collector = Collector(backend, workload, {method.label: Candidate(method)}, scorer, len(samples))
    with tqdm(total=2 * len(samples), leave=False, disable=None) as bar:
        backend.on_progress = bar.update
        verdict = evaluate(collector, Grid(Goal.of(sections.Recommendation()), controls=()))
    return _report(verdict, collector, backend, method)


def equals_base(text: str, references: list[str]) -> float:
    """Scores a reply by whether it is base's, but for case, spaces and end punctuation."""
    return float(normalised(text) == normalised(references[0]))


def _at_new_endpoints(record: Any, moved: Sequence[str]) -> Any:
    """Returns the record with its servers moved. Each of `moved` is OLD=NEW, or base's new endpoint alone."""
    if moved and "endpoint" not in record:
        raise InputError("--endpoint is for the export of a served model")
    known = [name.rpartition(" at ")[2] for name in record.get("servers", ())]
    pairs = (each.split("=", 1) if "=" in each else (record["endpoint"], each) for each in moved)
    new = {checked_endpoint(old): checked_endpoint(new) for old, new in pairs}
    for old in new.keys() - set(known):
        raise InputError(f"--endpoint: the export does not use {old}, but {', '.join(known)}")

    def replaced(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: new.get(each, each) if key == "endpoint" else replaced(each) for key, each in value.items()}

    return replaced(record)


def _samples(data: str, limit: int, prompt_format: Mapping[str, Any]) -> tuple[list[Sample], PromptFormat]:
    """Reads the samples from `data`, which is what `init` takes, or a config, whose first dataset is used."""
    own = {
        "limit": limit,
        "task": prompt_format["task"],
        "prompt": prompt_format["prompt"],
        "template": prompt_format["template"],
    }
    is_config = Path(data).suffix.lower() in (".yaml", ".yml")
    given = load_config(Path(data)).datasets[0].model_dump() if is_config else recognised(data) | {"name": "data"}
    entry = checked(Dataset, given | own, "verify")
    check_samples(entry, 0, ["evaluation"])
    return list(read_samples(entry, 0, "evaluation")), PromptFormat(
        "", prompt_format["task"], Wording.of(prompt_format), prompt_format["max_new_tokens"]
    )


def _report(verdict: Verdict, collector: Collector, backend: Deployed, method: Method) -> int:
    """Prints what was measured, and returns the exit status."""
    if len(left_out := verdict.failures.get(BASE, {})) == len(collector.replies):
        raise InputError(f"base could not answer any sample: {', '.join(sorted(set(left_out.values())))}")
    (own,), (base_costs, costs) = verdict.assessments, verdict.costs
    # A cascade's passes are asked apart, so its whole replies are those of the rounds of timing.
    rounds = [each[method.label].ms / 1000 for each in collector.meter.rounds if method.label in each]
    passes = [each for part in (method.passes or (method,))[:2] for each in backend.measured[part or Method()]]
    lines = [
        _line("base", backend.measured[Method()], base_costs),
        _line(method.label, passes, costs, rounds * bool(method.passes)),
    ]
    print(tabulate(lines, HEADERS, floatfmt=("", ".3g", ".3g", ".3g", ",.0f", ".2f"), missingval="not seen"))
    answered = [(base, each) for base, each in collector.replies.values() if not base["failure"]]
    same = [not each["failure"] and equals_base(each["text"], [base["text"]]) for base, each in answered]
    print(f"\n{sum(same):,.0f} of {len(same):,} replies equal base's ({np.mean(same):.0%}).\n{speed_up(own.savings)}")
    return int(bool(own.savings.ignored) or own.savings.latency_saved_high < 0)


def _line(
    name: str, passes: Sequence[Measured], costs: Mapping[str, Any], whole: Sequence[float] = ()
) -> tuple[object, ...]:
    seconds, memory = (
        whole or [each.timing.ms / 1000 for each in passes],
        [each.memory / 1e9 for each in passes if each.memory],
    )
    traces = [trace for each in passes if (trace := each.timing.reply.trace) and trace.keys]
    tokens = costs.get("prompt_tokens") or np.mean([trace.keys[0] for trace in traces])
    return name, *np.percentile(seconds, [50, 95]), 60 / np.mean(seconds), tokens, max(memory, default=None)
