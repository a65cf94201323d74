"""Measures the geometry of one sample's tokens, state by state, in float64."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.float64]  # [tokens, width]

FEWEST_DISTINCT_TOKENS = 10
DISCARDED_RATIOS = 0.1
# Tokens closer than this share of their length differ by rounding alone.
NEAR_DUPLICATE = 1e-6
# The metrics' limits, where they are not 0 and infinity.
SMALLEST = {"effective_rank": 1.0, "effective_rank_unit": 1.0}
LARGEST = {"entropy_normalized": 1.0, "curvature": np.pi, "token_curvature": np.pi}


class Measurement(NamedTuple):
    layer: int
    metric: str
    value: float | None
    reason: str | None


class Undefined(Exception):
    """An error whose message says why a metric is undefined for these tokens."""


def entropy(tokens: Tokens) -> float:
    gram = tokens @ tokens.T if len(tokens) <= tokens.shape[1] else tokens.T @ tokens
    spectrum = np.linalg.eigvalsh(gram)
    shares = spectrum[spectrum > 0] / spectrum[spectrum > 0].sum()
    if not len(shares):
        raise Undefined("the tokens do not vary")
    return float(-(shares * np.log(shares)).sum())


def entropy_unit(tokens: Tokens) -> float:
    centred = tokens - tokens.mean(0)
    moved = _lengths(centred) > NEAR_DUPLICATE * _lengths(tokens)
    return entropy(centred[moved] / _lengths(centred[moved])[:, None])


def intrinsic_dimension(tokens: Tokens) -> float:
    """Estimates the dimension by TwoNN (Facco et al. 2017), from the ratio of two nearest neighbours' distances."""
    centred = tokens - tokens.mean(0)
    gram = centred @ centred.T
    squared = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    resolution = NEAR_DUPLICATE**2 * np.maximum(_lengths(tokens) ** 2, gram.diagonal())
    distinct = ~np.tril(squared <= resolution[:, None], -1).any(1)
    count = int(distinct.sum())
    if count < FEWEST_DISTINCT_TOKENS:
        raise Undefined(f"fewer than {FEWEST_DISTINCT_TOKENS} distinct tokens")
    squared = squared[np.ix_(distinct, distinct)]
    np.fill_diagonal(squared, np.inf)
    first, second = np.partition(squared, 1, axis=1)[:, :2].T
    log_ratios = np.sort(np.log(second / first) / 2)[: int(count * (1 - DISCARDED_RATIOS))]
    if log_ratios[-1] < NEAR_DUPLICATE:
        raise Undefined("every token's two nearest neighbours are equally far")
    log_survival = -np.log1p(-np.arange(1, len(log_ratios) + 1) / count)
    return float(log_ratios @ log_survival / (log_ratios @ log_ratios))


def mean_angle(first: Tokens, second: Tokens) -> float:
    """Returns the mean angle between corresponding rows, in radians. A zero row has no direction, and is left out."""
    lengths = _lengths(first) * _lengths(second)
    if not lengths.any():
        raise Undefined("no token makes two moves")
    cosines = np.einsum("td,td->t", first, second)[lengths > 0] / lengths[lengths > 0]
    return float(np.arccos(cosines.clip(-1, 1)).mean())


def token_curvature(tokens: Tokens) -> float:
    steps = np.diff(tokens, axis=0)
    return mean_angle(steps[:-1], steps[1:])


def _lengths(tokens: Tokens) -> NDArray[np.float64]:
    return np.sqrt(np.einsum("td,td->t", tokens, tokens))


def measure(states: Iterable[Tokens]) -> Iterator[Measurement]:
    """Yields every metric at every state. Only the last state and the last move are held, whatever the depth."""
    previous = last_move = None
    for layer, tokens in enumerate(states):
        yield from _within_state(layer, tokens)
        if previous is not None:
            move = tokens - previous
            if last_move is not None:
                yield _attempt(layer - 1, "curvature", mean_angle, last_move, move)
            last_move = move
        previous = tokens


def _within_state(layer: int, tokens: Tokens) -> Iterator[Measurement]:
    plain = _attempt(layer, "entropy", entropy, tokens)
    unit = _attempt(layer, "entropy_unit", entropy_unit, tokens)
    yield from (plain, unit)
    for source, metric, derive in (
        (plain, "effective_rank", np.exp),
        (unit, "effective_rank_unit", np.exp),
        (unit, "entropy_normalized", lambda value: value / np.log(min(tokens.shape))),
    ):
        yield source._replace(metric=metric, value=None if source.value is None else float(derive(source.value)))
    yield _attempt(layer, "intrinsic_dimension", intrinsic_dimension, tokens)
    yield _attempt(layer, "token_curvature", token_curvature, tokens)


def _attempt(layer: int, metric: str, function: Callable[..., float], *tokens: Tokens) -> Measurement:
    try:
        if not all(np.isfinite(part).all() for part in tokens):
            raise Undefined("the activations are not finite")
        return Measurement(layer, metric, function(*tokens), None)
    except Undefined as reason:
        return Measurement(layer, metric, None, str(reason))


def stabilisation_layer(curve: Mapping[int, float], tolerance: float) -> int | None:
    """Returns the first state from which `curve` stays within `tolerance` of its median over the remaining states.

    One or two states are near their own median whatever they hold, so at least three must remain.
    """
    layers = sorted(curve)
    values = np.array([curve[layer] for layer in layers])
    for start in range(len(layers) - 2):
        median = np.median(values[start:])
        if (np.abs(values[start:] - median) <= tolerance * abs(median)).all():
            return layers[start]
    return None
