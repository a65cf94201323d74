"""One optimiser step at half depth, beside a plain peft step on the stock model."""

from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from PIL.Image import Image

from benchmarks.workloads import CAPTION
from oracle import Oracle
from visual_depth import Cut
from visual_depth.backends.engine.adapters import PROJECTIONS, new_adapter
from visual_depth.backends.engine.instruments import timed
from visual_depth.backends.engine.training import Distiller, Example
from visual_depth.backends.engine.vlm import VLM
from visual_depth.config.sections import Training
from visual_depth.requests import Turn

TARGET = list(range(200, 224))
STEPS = 3  # The first warms up.


def step_times(vlm: VLM, oracle: Oracle, images: list[Image]) -> tuple[float, float]:
    """Milliseconds, ours and plain. We read vision features that were computed before; peft runs the tower."""
    cut = vlm.layers // 2
    examples = [Example(vlm.encode(Turn((image,), CAPTION)), TARGET) for image in images]
    with new_adapter(vlm, rank=16, alpha=32, dropout=0.05) as adapted:
        distiller = Distiller(vlm.decoder, adapted, Cut(cut), Training(micro_batch_size=len(images)), seed=0)
        ours = min(timed(partial(distiller.step, examples))[1] for _ in range(STEPS))

    targets = rf".*(text|language)_model\..*\.({PROJECTIONS})"
    plain = get_peft_model(oracle.model, LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules=targets))
    optimiser = torch.optim.AdamW([weight for weight in plain.parameters() if weight.requires_grad], lr=2e-4)
    batch = oracle.batch([oracle.extended(oracle.inputs([image], CAPTION), TARGET) for image in images])
    labels = batch["input_ids"].clone()
    labels[:, : -len(TARGET)] = -100

    def step() -> None:
        with oracle.hiding(oracle.is_image(batch), cut):
            plain(**batch, labels=labels, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    plain.train()
    stock = min(timed(step)[1] for _ in range(STEPS - 1))
    plain.unload().eval()
    return ours, stock
