"""LoRA adapters on the decoder: standard peft folders that also name their base model and cut."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model

from visual_depth.engine.vlm import VLM
from visual_depth.errors import InputError
from visual_depth.spec.variants import Cut
from visual_depth.store.adapter_record import read_record, write_record

PROJECTIONS = "q_proj|k_proj|v_proj|o_proj|gate_proj|up_proj|down_proj"


@contextmanager
def new_adapter(vlm: VLM, cut: int, rank: int, alpha: int, dropout: float) -> Iterator[Any]:
    # The vision tower's projections have the same names, so the pattern starts at the decoder.
    decoder = next(name for name, module in vlm.model.named_modules() if module is vlm.decoder.module)
    targets = rf"{decoder}\.layers\.\d+\.\w+\.({PROJECTIONS})"
    config = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets)
    with _attached(vlm, get_peft_model(vlm.model, config), cut) as adapted:
        yield adapted


@contextmanager
def stored_adapter(vlm: VLM, folder: Path) -> Iterator[Cut]:
    """Until it ends, `vlm` runs the adapter's cut and refuses any other variant."""
    cut = checked_record(vlm, folder)["cut"]
    with _attached(vlm, PeftModel.from_pretrained(vlm.model, folder).eval(), cut):
        yield Cut(cut)


@contextmanager
def _attached(vlm: VLM, adapted: Any, cut: int) -> Iterator[Any]:
    vlm.only_variant = Cut(cut)
    try:
        yield adapted
    finally:
        adapted.unload()
        vlm.model.eval()
        vlm.only_variant = None


def save_adapter(vlm: VLM, adapted: Any, folder: Path, cut: int, source: str) -> None:
    adapted.peft_config["default"].base_model_name_or_path = source
    adapted.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # An empty model card.
    write_record(folder, source=source, signature=vlm.signature, cut=cut)


def checked_record(vlm: VLM, folder: Path) -> dict[str, Any]:
    record = read_record(folder)
    if record.get("signature", vlm.signature) != vlm.signature:
        raise InputError(f"the adapter in {folder} was trained on other weights: those of {record['source']}")
    return record
