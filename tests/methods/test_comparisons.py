import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from visual_depth.stats.comparisons import at_equal_cost, on_frontier
from visual_depth.store.schemas import SCHEMAS

PAIR = {"model": "m", "dataset": "d", "task": "short"}


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=8))
def test_the_frontier_is_what_nothing_else_beats(points):
    marked = pl.DataFrame(points, {"cost": pl.Float64, "mean": pl.Float64}, orient="row").select(
        on_frontier(pl.col("cost"))
    )
    unbeaten = [not any(c <= own[0] and m >= own[1] and (c, m) != own for c, m in points) for own in points]
    assert marked.to_series().to_list() == unbeaten


def test_a_rival_is_mixed_to_the_same_cost_and_never_extrapolated():
    settings = {  # Its cost, and its score on each of two samples.
        "base": (100, [1, 1]),
        "A(1)": (20, [0, 0]),
        "A(2)": (60, [1, 0]),
        "B(1)": (10, [1, 1]),
        "B(2)": (30, [1, 0]),
        "B(3)": (60, [0, 0]),
        "B(4)": (90, [1, 1]),
    }
    named = {name: PAIR | {"method": name.partition("(")[0], "setting": name, "adapted": False} for name in settings}
    rows = [
        (PAIR | {"control": "base"} if name == "base" else named[name])
        | {"sample": str(index), "image": str(index), "exact_match": score}
        for name, (_, scores) in settings.items()
        for index, score in enumerate(scores)
    ]
    scores = pl.LazyFrame(pa.Table.from_pylist(rows, SCHEMAS["scores"]))
    costs = pl.DataFrame([named[name] | {"gflops": float(cost), "entry": name} for name, (cost, _) in settings.items()])
    table = pl.concat(at_equal_cost(scores, costs.with_columns(prompt_tokens=None), seed=0))
    against_a = {row["setting"]: row for row in table.filter(rival="A").to_dicts()}
    means = {name: row["mean"] for name, row in against_a.items()}
    assert means == pytest.approx({"B(2)": 0.5 - 0.125, "B(3)": -0.5, "B(4)": 1 - 0.875})
    assert (against_a["B(4)"]["rival_settings"], against_a["B(4)"]["rival_shares"]) == (["A(2)", "base"], [0.25, 0.75])
    assert dict(table.filter(rival="B")["setting", "mean"].rows()) == {"A(1)": -0.75, "A(2)": 0.5}
    assert (table["low"] < 0).all() and (table["high"] > 0).all()
