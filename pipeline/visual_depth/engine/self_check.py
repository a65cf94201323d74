"""Holds the engine against the stock model, on the checkpoint and transformers release actually in use."""

from collections.abc import Sequence

import torch
from PIL.Image import Image

from visual_depth.engine.prefill import prefill_cut
from visual_depth.engine.stepper import Move, Stepper
from visual_depth.engine.vlm import VLM

# On the length of the logits' difference, as a share of the length of the stock logits about their mean.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


def difference_from_stock(vlm: VLM, images: Sequence[Image], text: str) -> float:
    """The larger relative difference of the uncut logits: after prefill, and after one decoding step."""
    inputs = vlm.encoder.process(images, text)
    with torch.inference_mode():
        staircase = prefill_cut(vlm.decoder, vlm.encoder.embed(inputs), vlm.layers)
        # Any text token serves; the model's own choice could be an image placeholder.
        token = int(inputs["input_ids"][0, -1])
        second = Stepper(vlm.decoder, staircase, [0], 1).advance([Move(0, 0, token)])
        ours = torch.cat([staircase.logits.cpu(), second.cpu()]).float()

    for name in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], inputs[name][:, -1:]], dim=1)
    with torch.no_grad():
        stock = vlm.model(**vlm.encoder.on_device(inputs), use_cache=False, logits_to_keep=2).logits
    stock = stock[0, -2:].cpu().float()
    return float(((ours - stock).norm(dim=1) / (stock - stock.mean(1, keepdim=True)).norm(dim=1)).max())
