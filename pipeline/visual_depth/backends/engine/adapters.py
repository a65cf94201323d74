"""LoRA adapters on the decoder: standard peft folders that also name their base model and setting."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from visual_depth.backends.engine.engine import Engine
from visual_depth.backends.engine.kernels import Dropout
from visual_depth.backends.local import LocalModel
from visual_depth.errors import InputError
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method
from visual_depth.methods.registry import as_entry
from visual_depth.store.identity import dtype_name, read_record, write_record

PROJECTIONS = "q_proj|k_proj|v_proj|o_proj|gate_proj|up_proj|down_proj"


@contextmanager
def new_adapter(engine: Engine, rank: int, alpha: int, dropout: float) -> Iterator[Any]:
    from peft import LoraConfig, get_peft_model  # Takes a second, which most jobs need not wait for.

    # The vision tower's projections have the same names, so the pattern starts at the decoder.
    decoder = next(name for name, module in engine.model.named_modules() if module is engine.decoder.module)
    targets = rf"{decoder}\.layers\.\d+\.\w+\.({PROJECTIONS})"
    config = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets)
    with _attached(engine, get_peft_model(engine.model, config)) as adapted:
        for layer in (each for each in adapted.modules() if hasattr(each, "lora_dropout") and dropout):
            layer.lora_dropout["default"] = Dropout(dropout)
        yield adapted


@contextmanager
def stored_adapter(engine: Engine, folder: Path, methods: Collection[Method]) -> Iterator[None]:
    """Attaches a stored adapter, and refuses `methods` other than the one that it was trained for."""
    from peft import PeftModel

    record = checked_record(engine, folder)
    for method in methods:
        if not _purpose(method).items() <= record.items():
            trained_for = record.get("method") or Cut(record["cut"])
            raise InputError(f"the adapter in {folder} was trained for {trained_for}, not for {method}")
    with _attached(engine, PeftModel.from_pretrained(engine.model, folder).eval()):
        yield


@contextmanager
def _attached(engine: Engine, adapted: Any) -> Iterator[Any]:
    try:
        yield adapted
    finally:
        adapted.unload()
        engine.model.eval()


def save_adapter(engine: Engine, adapted: Any, folder: Path, method: Method, source: str) -> None:
    adapted.peft_config["default"].base_model_name_or_path = source
    adapted.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # An empty model card.
    # Four-bit weights have a signature of their own, so `load_cut` must load them as such.
    kind = getattr(getattr(engine.model.config, "quantization_config", None), "bnb_4bit_quant_type", None)
    loading = {"quantization": kind, "dtype": dtype_name(engine.model.dtype)} if kind == "nf4" else {}
    write_record(folder, source=source, signature=engine.signature, **_purpose(method), **loading)


def _purpose(method: Method) -> dict[str, Any]:
    return {"cut": method.layer} if type(method) is Cut else {"method": as_entry(method)}


def checked_record(engine: LocalModel, folder: Path) -> dict[str, Any]:
    record = read_record(folder)
    if record.get("signature", engine.signature) != engine.signature:
        raise InputError(f"{folder} was made for other weights: those of {record['source']}")
    return record
