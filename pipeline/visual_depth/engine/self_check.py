"""Holds the engine against the stock model, on the checkpoint and transformers release actually in use."""

import torch

from visual_depth.engine.decode import DecodingBatch, Move
from visual_depth.engine.finite import check_finite
from visual_depth.engine.prefill import Path, first_logits, prefill
from visual_depth.engine.vlm import VLM
from visual_depth.methods.cut import Cut
from visual_depth.spec.requests import Turn

# On the length of the logits' difference, as a share of the length of the stock logits about their mean.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


def difference_from_stock(vlm: VLM, turn: Turn) -> float:
    """The larger relative difference of the uncut logits: after prefill, and after one decoding step."""
    inputs = vlm.chat(turn)
    with torch.inference_mode():
        prefilled = prefill(vlm.decoder, [Path(vlm.encoder(inputs), Cut(vlm.layers))])
        # Any text token serves; the model's own choice could be an image placeholder.
        token = int(inputs["input_ids"][0, -1])
        second = DecodingBatch(vlm.decoder, prefilled, [0], 1).advance([Move(0, 0, token)]).distinct
        ours = torch.cat([first_logits(vlm.decoder, prefilled).cpu(), second.cpu()])
    check_finite(ours, "the logits")

    for name in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], inputs[name][:, -1:]], dim=1)
    with torch.no_grad():
        stock = vlm.model(**vlm.encoder.on_device(inputs), use_cache=False, logits_to_keep=2).logits
    stock = stock[0, -2:].cpu().float()
    return float(((ours.float() - stock).norm(dim=1) / (stock - stock.mean(1, keepdim=True)).norm(dim=1)).max())
