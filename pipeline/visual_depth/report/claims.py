"""The paper's claims, each with its verdict on every model."""

from dataclasses import dataclass
from typing import Any

import polars as pl

STATEMENTS = {
    "image_stabilises": "The geometry of image tokens settles early, while that of text keeps changing.",
    "image_interchangeable": "Image tokens of one depth can stand in for those of another.",
    "text_not_interchangeable": "Text tokens cannot: the wider the gap, the more the output changes.",
    "task_dependence": "Captions and longer replies need a deeper cut than a single token.",
    "recovery": "Distillation brings a cut model closer to the unmodified one.",
    "recovery_grows": "The deeper the cut, the closer the adapted model comes.",
    "captions_recover_more": "Captions recover further than short answers.",
    "decoding_stabilises": "After distillation the decoding strategy matters less.",
    "prefill_saving": "Cost is nearly linear in the cut, and the saving is in prefill.",
    "frontier_shift": "At equal cost the adapted model is better.",
    "reasoning_no_rescue": "Reasoning chains do not make up for a cut, and their summaries degrade least.",
    "across_models": "The first four claims hold in every model; LLaVA bears a cut best and InternVL worst.",
}


@dataclass(frozen=True)
class Claim:
    name: str
    statement: str
    rows: list[dict[str, Any]]

    @property
    def contradicted_on(self) -> list[str]:
        return [row["model"] for row in self.rows if row["verdict"] == "contradicted"]


def gather(claims: pl.DataFrame) -> list[Claim]:
    """In the paper's order."""
    by_name = {name: claims.filter(claim=name).to_dicts() for name in STATEMENTS}
    return [Claim(name, STATEMENTS[name], rows) for name, rows in by_name.items() if rows]
