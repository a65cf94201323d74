"""What an export's visual_depth.json holds."""

from typing import Any

from visual_depth.errors import InputError
from visual_depth.export.choice import Choice
from visual_depth.export.results import Results
from visual_depth.store import parquet
from visual_depth.store.record import read_record

# How the model ran in the study. The last two let `load_cut` notice other weights.
RECORDED = ("source", "revision", "base_revision", "dtype", "processor", "quantization", "fingerprint", "signature")
ASKING = ("task", "prompt", "template", "system", "max_new_tokens")


def record_of(results: Results, choice: Choice) -> dict[str, Any]:
    runs = results.runs(choice.stage)
    ran_as = runs[0]["models"][results.model]
    record = choice.record | {key: ran_as[key] for key in RECORDED if key in ran_as} | {"asking": _asking(runs)}
    if choice.adapter:
        results.provenance(f"{choice.adapter}/loss.parquet")
        parquet.verified(results.root / choice.adapter / "loss.parquet")  # It vouches for the weights.
        record["signature"] = read_record(results.root / choice.adapter)["signature"]
    return record


def _asking(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """How the datasets put their samples to the model, as far as they agree."""
    first, *others = ({key: run["settings"].get(key) for key in ASKING} for run in runs)
    if any(other["system"] != first["system"] for other in others):
        raise InputError("the datasets have different system prompts, and an export has one: choose a --dataset")
    return first if all(other == first for other in others) else {"system": first["system"]}
