"""Scores a text against its references. Identical texts score 1, and an empty one 0 against any other."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import BLEU
from sentence_transformers import SentenceTransformer

from visual_depth.families.checkpoint import fetch
from visual_depth.names import PROSE_METRICS
from visual_depth.scoring.answers import spaced, words

Comparison = tuple[str, tuple[str, ...]]
# The default embedder gives English words about 1.1 tokens each, and those of other languages 1.6 or more.
MOST_TOKENS_PER_WORD = 1.5
# The largest share of unknown tokens, or of truncated texts, that gives no warning.
MOST_UNREAD = 0.05


class _Words:
    """A tokenizer like rouge-score's own, except that it keeps the letters outside a-z."""

    def tokenize(self, text: str) -> list[str]:
        return words(text)


@cache
def load_embedder(source: str) -> Any:
    return SentenceTransformer(str(fetch(source, None)), device="cpu")


def _similarities(comparisons: Sequence[Comparison], embedder: str) -> list[float]:
    """Returns each text's cosine similarity to its nearest reference. Each distinct text is embedded once."""
    texts = sorted({text for given, references in comparisons for text in (given, *references)})
    vectors = dict(zip(texts, load_embedder(embedder).encode(texts, normalize_embeddings=True), strict=True))
    return [max(np.dot(vectors[text], vectors[other]) for other in references) for text, references in comparisons]


def embedder_warnings(texts: Sequence[str], embedder: str) -> Iterator[str]:
    """Yields the reasons why `semantic_similarity` may say little about these texts."""
    model = load_embedder(embedder)

    def tokens_of(given: Sequence[str]) -> list[list[int]]:
        return model.tokenizer(list(given), add_special_tokens=False, verbose=False)["input_ids"]

    if spelt := [word for text in texts for word in words(text) if not word.isdigit()]:
        tokens = [token for of_word in tokens_of(spelt) for token in of_word]
        unknown, per_word = tokens.count(model.tokenizer.unk_token_id) / len(tokens), len(tokens) / len(spelt)
        # A multilingual vocabulary splits the words of every language.
        split = per_word > MOST_TOKENS_PER_WORD and len(model.tokenizer) < 100_000
        if unknown > MOST_UNREAD or split:
            yield (
                f"the embedder {embedder} seems not to know the language of these texts ({unknown:.0%} unknown tokens, "
                f"{per_word:.1f} tokens a word), so `semantic_similarity` says little; set `scoring.embedder`"
            )
    room = model.max_seq_length - model.tokenizer.num_special_tokens_to_add()
    if (cut_off := sum(len(tokens) > room for tokens in tokens_of(texts))) > MOST_UNREAD * len(texts):
        yield (
            f"the embedder {embedder} reads only the first {room} tokens of a text, so `semantic_similarity` misses "
            f"the end of {cut_off:,} of {len(texts):,} texts; set `scoring.embedder`"
        )


def text_scores(comparisons: Sequence[Comparison], embedder: str) -> dict[Comparison, dict[str, float]]:
    scores = {each: dict.fromkeys(PROSE_METRICS, float(each[0] in each[1])) for each in comparisons}
    unsettled = [(text, others) for text, others in scores if text and any(others) and text not in others]
    similarities = _similarities(unsettled, embedder) if unsettled else []
    bleu, rouge = BLEU(effective_order=True), RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=_Words())
    for (text, references), similarity in zip(unsettled, similarities, strict=True):
        found = {name: score.fmeasure for name, score in rouge.score_multi(references, text).items()}
        found["bleu"] = bleu.sentence_score(spaced(text), [*map(spaced, references)]).score / 100
        found["semantic_similarity"] = similarity
        scores[text, references] = {name: min(float(score), 1.0) for name, score in found.items()}
    return scores
