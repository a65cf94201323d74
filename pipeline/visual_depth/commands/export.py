"""Writes a folder that `load_cut` runs."""

import shutil
from pathlib import Path
from typing import Any

import polars as pl

from visual_depth.errors import InputError
from visual_depth.spec.names import ALL_TASKS, STAGES
from visual_depth.store import parquet
from visual_depth.store.adapter_record import read_record, write_record
from visual_depth.store.atomic import atomic
from visual_depth.store.audit import Audit, Finding
from visual_depth.study import layout

# How the model ran in the study. The last two let `load_cut` notice other weights.
RECORDED = ("source", "revision", "base_revision", "dtype", "processor", "quantization", "fingerprint", "signature")
ASKING = ("task", "prompt", "template", "system", "max_new_tokens")


def main(
    results: Path, folder: Path, model: str | None, dataset: str | None, cut: int | None, no_adapter: bool
) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty: name a new folder")
    scores = sorted(results.glob("scores/*/*/*.parquet"))
    if not scores:
        raise InputError(f"{results} holds no scored generations: run the study first")
    model = _chosen("model", model, {path.parent.name for path in scores})
    scores = [path for path in scores if path.parent.name == model]
    datasets = {path.stem for path in scores}
    if dataset or len(datasets) == 1:
        dataset = _chosen("dataset", dataset, datasets)

    audit = Audit(results)
    adapters = results / "adapters" / model / dataset if dataset and not no_adapter else None
    if cut is None:
        cut, adapted = _recommended(audit, results, model, dataset or ALL_TASKS, with_adapter=adapters is not None)
        adapters = adapters if adapted else None
    layers = pl.read_parquet(results / _sound(audit, results, f"models/{model}.parquet").path, glob=False)[
        "layers"
    ].item()
    if not 0 <= cut <= layers:
        raise InputError(f"cut {cut} is outside the 0..{layers} layers of '{model}'")
    adapter = adapters / f"cut-{cut}" if adapters and (adapters / f"cut-{cut}").is_dir() else None

    ran = [
        _sound_shard(audit, results, model, each).provenance for each in ([dataset] if dataset else sorted(datasets))
    ]
    ran_as = ran[0]["models"][model]
    record = {key: ran_as[key] for key in RECORDED if key in ran_as} | {"asking": _asking(ran)}
    with atomic(folder.resolve()) as draft:
        draft.mkdir()
        if adapter:
            parquet.verified(results / _sound(audit, results, f"{adapter.relative_to(results)}/loss.parquet").path)
            record["signature"] = read_record(adapter)["signature"]
            for file in adapter.glob("adapter_*"):
                shutil.copy(file, draft)
        write_record(draft, cut=cut, **record)
    print(f"Wrote {folder}: '{model}' cut at {cut} of {layers}, {'with its' if adapter else 'with no'} adapter.")
    print(
        f"  from visual_depth import load_cut\n  model = load_cut({str(folder)!r})\n  model.generate([image], prompt)"
    )


def _asking(provenances: list[dict[str, Any]]) -> dict[str, Any]:
    """How the datasets put their samples to the model, as far as they agree."""
    first, *others = ({key: each["settings"].get(key) for key in ASKING} for each in provenances)
    if any(other["system"] != first["system"] for other in others):
        raise InputError("the datasets have different system prompts, and an export has one: choose a --dataset")
    return first if all(other == first for other in others) else {"system": first["system"]}


def _sound(audit: Audit, results: Path, name: str) -> Finding:
    finding = audit.of(name)
    if finding.state != "sound":
        raise InputError(
            f"{results / name} is not sound ({finding.state}: {finding.reason}). "
            "`visual-depth audit` says how to mend it"
        )
    return finding


def _sound_shard(audit: Audit, results: Path, model: str, dataset: str) -> Finding:
    """Generations that say how the model ran. Those of a stage that has left the study may be stale."""
    stages = dict.fromkeys(["truncation", *STAGES])
    shards = (layout.path(layout.generations(stage), model=model, dataset=dataset, shard=0) for stage in stages)
    if not (names := [name for name in shards if (results / name).exists()]):
        raise InputError(f"{results} holds no generations of '{model}': run the study again")
    return _sound(audit, results, next((name for name in names if audit.of(name).state == "sound"), names[0]))


def _chosen(kind: str, name: str | None, names: set[str]) -> str:
    if name is None and len(names) == 1:
        return next(iter(names))
    if name not in names:
        raise InputError(f"--{kind} must be one of: {', '.join(sorted(names))}")
    return name


def _recommended(audit: Audit, results: Path, model: str, dataset: str, with_adapter: bool) -> tuple[int, bool]:
    """The shallowest confirmed cut, and whether it needs its adapter."""
    table = results / "tables" / "recommendation.parquet"
    if not table.exists():
        raise InputError(f"{table} does not exist: finish the study, or choose a --cut")
    _sound(audit, results, "tables/recommendation.parquet")
    rows = pl.read_parquet(table, glob=False).filter(with_adapter | ~pl.col("adapted"), model=model, dataset=dataset)
    if not rows["confirmed"].any():
        notes = "".join(f"\n  cut {cut}: {note}" for cut, note in rows["cut", "note"].iter_rows())
        raise InputError(f"no cut is confirmed for '{model}' on '{dataset}'. To export one anyway, give --cut.{notes}")
    cut, adapted = rows.filter("confirmed").sort("cut", "adapted")["cut", "adapted"].row(0)
    return cut, adapted
