"""Scores of a text against its references. Identical texts score 1, and an empty one 0 against any other."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import datasets
import evaluate
import numpy as np
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import BLEU
from sentence_transformers import SentenceTransformer

from visual_depth.families.checkpoint import fetch

Comparison = tuple[str, tuple[str, ...]]
ROUGES = ("rouge1", "rouge2", "rougeL")


class _PerText(evaluate.Metric):
    """Defined here because `evaluate.load` needs the network."""

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = datasets.Features(predictions=text, references=datasets.List(text))
        return evaluate.MetricInfo(description="", citation="", features=features)


class Bleu(_PerText):
    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, list[float]]:
        bleu = BLEU(effective_order=True)
        return {"bleu": [score.score / 100 for score in map(bleu.sentence_score, predictions, references)]}


class _Words:
    """As rouge-score's own tokenizer, which however drops every letter outside a-z."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(r"[^\W_]+", text.lower())


class Rouge(_PerText):
    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, list[float]]:
        scores = list(map(RougeScorer(ROUGES, tokenizer=_Words()).score_multi, references, predictions))
        return {name: [score[name].fmeasure for score in scores] for name in ROUGES}


@cache
def _embedder(source: str) -> Any:
    return SentenceTransformer(str(fetch(source, None)), device="cpu")


def _similarities(comparisons: Sequence[Comparison], embedder: str) -> list[float]:
    """The cosine to the nearest reference. Each distinct text is embedded once."""
    texts = sorted({text for given, references in comparisons for text in (given, *references)})
    vectors = dict(zip(texts, _embedder(embedder).encode(texts, normalize_embeddings=True), strict=True))
    return [max(np.dot(vectors[text], vectors[other]) for other in references) for text, references in comparisons]


def text_scores(comparisons: Sequence[Comparison], embedder: str) -> dict[Comparison, dict[str, float]]:
    metrics = ("semantic_similarity", "bleu", *ROUGES)
    scores = {(text, references): dict.fromkeys(metrics, float(text in references)) for text, references in comparisons}
    unsettled = [
        (text, references) for text, references in scores if text and any(references) and text not in references
    ]
    if unsettled:
        given = {
            "predictions": [text for text, _ in unsettled],
            "references": [list(them) for _, them in unsettled],
        }
        columns = {"semantic_similarity": _similarities(unsettled, embedder)}
        for metric in (Bleu, Rouge):
            columns |= metric(keep_in_memory=True).compute(**given)
        for index, comparison in enumerate(unsettled):
            scores[comparison] = {name: min(float(columns[name][index]), 1.0) for name in metrics}
    return scores
