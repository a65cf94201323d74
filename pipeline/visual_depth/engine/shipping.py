"""Running an exported cut."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from peft import PeftModel
from PIL.Image import Image

from visual_depth.engine.adapters import checked_record
from visual_depth.engine.generate import replies_to
from visual_depth.engine.loading import load_model
from visual_depth.engine.vlm import VLM
from visual_depth.errors import InputError
from visual_depth.families.checkpoint import checkpoint_files
from visual_depth.methods.cut import Cut
from visual_depth.spec.requests import Request, Turn
from visual_depth.spec.strategies import Greedy
from visual_depth.store.adapter_record import read_record
from visual_depth.store.fingerprints import fingerprint

LOADING = ("revision", "base_revision", "dtype", "processor", "quantization")


class CutModel:
    """A model whose image tokens leave after `cut` layers."""

    def __init__(self, vlm: VLM, cut: int) -> None:
        self.cut = cut
        self._vlm = vlm

    def generate(self, images: Sequence[Image], prompt: str, max_new_tokens: int = 32) -> str:
        return self.generate_batch([(images, prompt)], max_new_tokens)[0]

    def generate_batch(self, requests: Sequence[tuple[Sequence[Image], str]], max_new_tokens: int = 32) -> list[str]:
        """The greedy reply to each (images, prompt), decoded as one batch."""
        greedy = Greedy(max_new_tokens)
        asked = [Request(Turn(tuple(images), prompt), Cut(self.cut), greedy) for images, prompt in requests]
        return [reply.text for reply in replies_to(self._vlm, asked)]


def load_cut(
    folder: str | PathLike[str], *, source: str | PathLike[str] | None = None, device: str = "auto"
) -> CutModel:
    """Loads what `visual-depth export` wrote. `source` says where a local base model has moved to."""
    folder = Path(folder).expanduser()
    record = read_record(folder)
    source = str(source or record["source"])
    if record.get("fingerprint") and fingerprint(checkpoint_files(source)) not in (None, record["fingerprint"]):
        raise InputError(f"{folder} was made for other weights: the files in {source} are not those that were studied")
    vlm = load_model(source, device=device, **{key: record[key] for key in LOADING if key in record})
    checked_record(vlm, folder)
    if (folder / "adapter_config.json").exists():
        PeftModel.from_pretrained(vlm.model, folder).merge_and_unload()
    return CutModel(vlm, record["cut"])
