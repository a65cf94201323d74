"""What is read from the first token's distribution. It is reduced on the device, and only numbers come back."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Rows of the vocabulary that are held in float64 at a time.
ROWS_AT_ONCE = 32


class LikeliestLetter(NamedTuple):
    letter: str
    token: int
    mass: float  # Of all the letters on offer together.


def divergences(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[float]:
    """KL(first ‖ second) of each pair of logits."""
    found = []
    for start in range(0, len(pairs), ROWS_AT_ONCE):
        rows = zip(*pairs[start : start + ROWS_AT_ONCE], strict=True)
        own, reference = (torch.stack(side).double().log_softmax(-1) for side in rows)
        found.append((own.exp() * (own - reference)).sum(-1).clamp(min=0))
    return torch.cat(found).tolist() if found else []


def likeliest_letters(tokenizer: Any, asked: Sequence[tuple[Tensor, str]]) -> list[LikeliestLetter]:
    """For each (logits, letters on offer)."""
    if not asked:
        return []
    # A letter is spelt bare or after a space, which byte-level and SentencePiece vocabularies write differently.
    token_id = tokenizer.backend_tokenizer.token_to_id
    spellings = [
        (letter, token)
        for letter in ascii_uppercase
        for space in ("", "Ġ", "▁")
        if (token := token_id(space + letter)) is not None
    ]
    tokens = torch.tensor([token for _, token in spellings], device=asked[0][0].device)
    probabilities = [
        torch.stack([logits for logits, _ in asked[start : start + ROWS_AT_ONCE]]).double().softmax(-1)[:, tokens]
        for start in range(0, len(asked), ROWS_AT_ONCE)
    ]
    found = []
    for (_, letters), row in zip(asked, torch.cat(probabilities).tolist(), strict=True):
        by_letter: dict[str, dict[int, float]] = {letter: {} for letter in letters}
        for (letter, token), probability in zip(spellings, row, strict=True):
            by_letter.get(letter, {})[token] = probability
        masses = {letter: sum(each.values()) for letter, each in by_letter.items()}
        best = max(masses, key=masses.__getitem__)
        found.append(LikeliestLetter(best, max(by_letter[best], key=by_letter[best].__getitem__), sum(masses.values())))
    return found
