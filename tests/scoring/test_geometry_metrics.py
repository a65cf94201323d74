import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from visual_depth.names import GEOMETRY_METRICS
from visual_depth.scoring.geometry import measure, stabilisation_layer


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def measured(*states, layer=0):
    return {found.metric: found for found in measure(states) if found.layer == layer}


def values(*states, layer=0):
    return {metric: found.value for metric, found in measured(*states, layer=layer).items()}


@pytest.mark.parametrize("rank", [2, 8, 64])
@pytest.mark.parametrize("width", [64, 300])
def test_equal_orthogonal_directions_give_their_number_as_rank(rank, width):
    directions = np.linalg.qr(normal(width, width))[0][:rank]
    found = values(np.concatenate([directions, -directions]))
    assert (found["entropy"], found["entropy_unit"]) == pytest.approx((math.log(rank),) * 2)
    assert (found["effective_rank"], found["effective_rank_unit"]) == pytest.approx((rank, rank))
    assert found["entropy_normalized"] == pytest.approx(math.log(rank) / math.log(min(2 * rank, width)))


def test_only_the_unit_entropy_ignores_offset_and_length():
    tokens = np.array([[3.0, 0], [-3, 0], [0, 1], [0, -1]])
    assert values(tokens)["entropy"] == pytest.approx(-0.9 * math.log(0.9) - 0.1 * math.log(0.1))
    assert values(tokens + 1000)["entropy"] < 1e-3
    assert values(tokens + 1000)["entropy_unit"] == pytest.approx(math.log(2))


@pytest.mark.parametrize("dimension", [2, 5])
def test_twonn_finds_a_subspace_and_agrees_with_scikit_dimension(dimension):
    from skdim.id import TwoNN

    tokens = normal(1200, dimension) @ np.linalg.qr(normal(30, 30))[0][:dimension]
    found = values(tokens)["intrinsic_dimension"]
    assert found == pytest.approx(dimension, rel=0.1)
    assert found == pytest.approx(TwoNN().fit(tokens).dimension_, rel=1e-6)


def test_repeated_and_nearly_repeated_tokens_do_not_sway_twonn():
    tokens = 100 * normal(40, 16)
    repeated = np.concatenate([tokens, tokens[:10], tokens[10:30] * (1 + 1e-7)])
    assert values(repeated)["intrinsic_dimension"] == pytest.approx(values(tokens)["intrinsic_dimension"])
    few = measured(np.tile(tokens[:9], (5, 1)))["intrinsic_dimension"]
    assert (few.value, few.reason) == (None, "fewer than 10 distinct tokens")


@pytest.mark.parametrize("angle", [0.3, math.pi / 2, 2.5])
def test_curvatures_of_a_regular_turn(angle):
    circle = np.array([[math.cos(step * angle), math.sin(step * angle)] for step in range(12)])
    assert values(circle)["token_curvature"] == pytest.approx(angle)
    states = [normal(5, 2) + point for point in circle[:3]]
    assert values(*states, layer=1)["curvature"] == pytest.approx(angle)
    assert "curvature" not in values(*states, layer=0) | values(*states, layer=2)


@given(st.integers(1, 14), st.integers(2, 6), st.sampled_from([0.0, 1.0, 1e30, math.inf]), st.integers(0, 99))
def test_any_tokens_give_a_finite_value_or_a_reason(tokens, width, scale, seed):
    with np.errstate(all="ignore"):
        found = measured(*(scale * normal(3, tokens, width, seed=seed)), layer=1)
    assert set(found) == set(GEOMETRY_METRICS)
    assert all(each.reason if each.value is None else math.isfinite(each.value) for each in found.values())


@pytest.mark.parametrize(
    ("curve", "layer"),
    [([5, 3, 1.05, 1, 0.95, 1], 2), ([1, 1, 1], 0), ([1, 2, 4, 8, 16], None), ([1, 1, 1, 5, 1, 1], None)],
)
def test_stabilisation_layer(curve, layer):
    assert stabilisation_layer(dict(enumerate(curve)), 0.1) == layer
