"""Words the paper's claims for the report, each with its criterion, its figure and its verdict on every model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl

from visual_depth.paper.claims.evidence import SMALLEST_EFFECT
from visual_depth.paper.claims.findings import FAR_FROM_ONE, LARGEST_BEND, NEAR_ONE, PREFILL_SHARE, SMALLEST_CV_DROP
from visual_depth.paper.claims.table import ALL_MODELS


class Wording(NamedTuple):
    statement: str
    bar: str
    """The criterion that the results must meet to support the claim."""
    figure: str


CLAIMS = {
    "image_stabilises": Wording(
        "The geometry of image tokens settles early, while that of text keeps changing.",
        "In the second half of the decoder, image entropy must stay within the tolerance of its median, and text "
        "entropy must not. The value is then above 0. The text is the figure's curve without the sink, its first "
        "token. The last state is left out, since no layer reads it and it jumps.",
        "geometry",
    ),
    "image_interchangeable": Wording(
        "Image tokens of one depth can stand in for those of another.",
        f"Agreement with base must stay above {NEAR_ONE} at every gap. Only a value under {FAR_FROM_ONE} contradicts.",
        "substitution",
    ),
    "text_not_interchangeable": Wording(
        "Text tokens cannot: the wider the gap, the more the output changes.",
        f"Agreement with base must fall by more than {SMALLEST_EFFECT} from the smallest gap to the largest.",
        "substitution",
    ),
    "task_dependence": Wording(
        "Captions and longer replies need a deeper cut than a single token.",
        f"They must need more layers than a single token does, by over {SMALLEST_EFFECT} of the depth.",
        "truncation",
    ),
    "recovery": Wording(
        "Distillation brings a cut model closer to the unmodified one.",
        f"The adapters must raise agreement with base by more than {SMALLEST_EFFECT}.",
        "recovery",
    ),
    "recovery_grows": Wording(
        "The deeper the cut, the closer the adapted model comes.",
        f"Its agreement must rise by more than {SMALLEST_EFFECT} from the shallowest trained cut to the deepest.",
        "recovery",
    ),
    "captions_recover_more": Wording(
        "Captions recover further than short answers.",
        f"The share of their loss that captions regain must exceed that of short answers by over {SMALLEST_EFFECT}.",
        "recovery",
    ),
    "decoding_stabilises": Wording(
        "After distillation the decoding strategy matters less.",
        "The spread is how far the five strategies' scores lie apart, as a share of their mean, with all datasets "
        f"pooled. On average over the cuts it must drop by more than {SMALLEST_CV_DROP}. A negative value means that "
        "adapters widen it.",
        "decoding",
    ),
    "prefill_saving": Wording(
        "Cost is nearly linear in the cut, and the saving is in prefill.",
        f"At least {PREFILL_SHARE} of the saved FLOPs must be prefill, and cost must stay within "
        f"{LARGEST_BEND:.0%} of the saving from a straight line.",
        "frontier",
    ),
    "frontier_shift": Wording(
        "At equal cost the adapted model is better.",
        f"Its quality must beat that of every unadapted cut that costs no more, by over {SMALLEST_EFFECT} on average.",
        "frontier",
    ),
    "reasoning_no_rescue": Wording(
        "Reasoning chains do not make up for a cut, and their summaries degrade least.",
        "Chains must regain under half of what direct answers lose, and their summaries must stay closer to base's "
        "than their captions and reasoning do. The value is then above 0.",
        "reasoning",
    ),
    "across_models": Wording(
        "The findings hold in every model, and LLaVA bears a cut best and InternVL worst.",
        "Every model must support the claims on settling, on replacing image and text tokens, and on longer replies. "
        "LLaVA must agree most with its base and InternVL least, which puts the value above 0.",
        "truncation",
    ),
}


@dataclass(frozen=True)
class Claim:
    name: str
    statement: str
    bar: str
    figure: str
    rows: list[dict[str, Any]]

    @property
    def ran(self) -> bool:
        return any(row["ran"] for row in self.rows)

    @property
    def contradicted_on(self) -> list[str]:
        return [row["model"] for row in self.rows if row["verdict"] == "contradicted"]


def gather(claims: pl.DataFrame) -> list[Claim]:
    """Returns the claims that the table has rows for, in the paper's order, without the models that ran none."""
    claims = claims.filter(pl.col("ran").any().over("model") | (pl.col("model") == ALL_MODELS) | ~pl.col("ran").any())
    by_name = {name: claims.filter(claim=name).to_dicts() for name in CLAIMS}
    return [Claim(name, *CLAIMS[name], rows) for name, rows in by_name.items() if rows]
