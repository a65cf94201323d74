"""Times an export beside base on this machine or its servers, and compares their replies."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from visual_depth.commands.init import recognised
from visual_depth.config.entries import Dataset
from visual_depth.config.files import checked, load_config
from visual_depth.config.servers import checked_endpoint
from visual_depth.core.ask import PromptFormat
from visual_depth.data.prompts import Wording
from visual_depth.data.sample import Sample
from visual_depth.data.sources import check_samples, read_samples
from visual_depth.errors import InputError
from visual_depth.export.exported import method_of
from visual_depth.export.trial import InProcess, Measured, OnServers, Trial
from visual_depth.methods.method import Method
from visual_depth.scoring.answers import normalised
from visual_depth.stats.bounds import TAIL, student_interval
from visual_depth.store.identity import read_record

HEADERS = ("", "median s", "95th percentile s", "replies a minute", "prompt tokens", "peak memory GB")


def verify(
    folder: Path,
    data: str,
    limit: int,
    moved: list[str] | None,
    source: str | None,
    device: str,
    code: list[str] | None,
) -> int:
    """Exits with 1 if the setting is ignored here, or is shown to be slower."""
    record = _at_new_endpoints(read_record(folder), moved or ())
    if not record.get("asking", {}).get("task"):
        raise InputError(f"{folder} holds no dataset's prompt: export again with --dataset")
    method, (samples, prompt_format) = method_of(record, code or ()), _samples(data, limit, record["asking"])
    trial: Trial = (
        OnServers(record, method) if "endpoint" in record else InProcess(folder, record, method, source, device)
    )
    print(
        f"{method.label} beside base, on {len(samples):,} samples, one request at a time.\n{trial.place}.\n", flush=True
    )
    sides: dict[Method, list[Measured]] = {Method(): [], method: []}
    for side in sides if isinstance(trial, InProcess) else ():  # A server has been warmed up by its probe.
        trial.measure(prompt_format.request(samples[0], side))
    for index, sample in enumerate(tqdm(samples, leave=False, disable=None)):
        for side in list(sides)[:: (-1) ** index]:
            sides[side].append(trial.measure(prompt_format.request(sample, side)))
    return _report(method.label, *sides.values())


def _at_new_endpoints(record: Any, moved: Sequence[str]) -> Any:
    """Each of `moved` is OLD=NEW, or base's new endpoint alone."""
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
    """`data` is what `init` takes, or a config, whose first dataset is used."""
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


def _report(label: str, base: Sequence[Measured], own: Sequence[Measured]) -> int:
    print(
        tabulate(
            [_line("base", base), _line(label, own)],
            HEADERS,
            floatfmt=("", ".3g", ".3g", ".3g", ",.0f", ".2f"),
            missingval="not seen",
        )
    )
    same = sum(normalised(one.reply.text) == normalised(other.reply.text) for one, other in zip(base, own, strict=True))
    print(f"\n{same:,} of {len(base):,} replies equal base's ({same / len(base):.0%}).")
    before, after = (np.array([[each.seconds] for each in side]) for side in (base, own))
    speed = before.sum() / after.sum()
    least, most = (end.item() for end in student_interval(before, after, TAIL)) if len(base) > 1 else (0, np.inf)
    print(
        f"It is {speed:.2f} times as fast"
        + (f" (95% interval {max(least, 0):.2f} to {most:.2f})." if len(base) > 1 else ".")
    )
    bills = [
        [each.reply.trace.bills[0] for each in side if each.reply.trace and each.reply.trace.bills]
        for side in (base, own)
    ]
    is_ignored = (
        bool(bills[0])
        and bills[0][0].server is not None
        and all(
            (one.prompt_tokens, one.ran) == (other.prompt_tokens, other.ran) for one, other in zip(*bills, strict=True)
        )
    )
    if is_ignored:
        print("The setting has no effect here: its prompts have just as many tokens as base's.")
    return int(is_ignored or most < 1)


def _line(name: str, side: Sequence[Measured]) -> tuple[object, ...]:
    seconds, memory = [each.seconds for each in side], [each.memory / 1e9 for each in side if each.memory]
    traces = [trace for each in side if (trace := each.reply.trace)]
    tokens = [sum(bill.prompt_tokens for bill in trace.bills) or trace.keys[0] for trace in traces]
    return name, *np.percentile(seconds, [50, 95]), 60 / np.mean(seconds), np.mean(tokens), max(memory, default=None)
