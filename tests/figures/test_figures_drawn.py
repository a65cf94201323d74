import json
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from PIL import Image

import visual_depth as vd
from figures.made_up_tables import drawing, made_up, rise
from visual_depth.figures.looks import METRIC_LABELS
from visual_depth.figures.render import render
from visual_depth.methods.registry import as_entry
from visual_depth.paper.stages import FIGURES
from visual_depth.scoring.metric import TASK_METRICS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

SHAPES = {"shapes": "choice"}
TEN = {"_hidden": 12, r"$\frac$ a_b": 16, "W" * 80: 20} | {f"model {depth}": depth for depth in range(21, 28)}


def draw(name, tables):
    return render(FIGURES[name].sheet(*(tables[table] for table in FIGURES[name].tables)))


def points(axes, label):
    (line,) = [line for line in axes.lines if line.get_label() == label]
    return line.get_xydata()


def legend(figure):
    return [text.get_text().replace("\n", "") for each in figure.legends for text in each.get_texts()]


def words(figure):
    return [text.get_text() for owner in (figure, *figure.axes) for text in owner.texts]


def assert_nothing_overlaps_or_is_clipped(figure):
    boxes = [artist.get_tightbbox() for artist in (*figure.axes, *figure.texts, *figure.legends)]
    assert Bbox.union([figure.bbox, *boxes]).bounds == figure.bbox.bounds
    assert not [pair for pair in combinations(boxes, 2) if pair[0].overlaps(pair[1])]
    for axes in figure.axes:
        ticks = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert not any(first.overlaps(second) for first, second in combinations(ticks, 2))


@pytest.mark.parametrize("name", FIGURES)
def test_one_model(name):
    figure = draw(name, made_up(datasets=SHAPES) if name == "geometry" else made_up())
    assert_nothing_overlaps_or_is_clipped(figure)
    assert "smolvlm-256m, n = 8 (n is small)" in words(figure)
    assert all(axes.get_ylabel() for axes in figure.axes)


@pytest.mark.parametrize("name", FIGURES)
def test_ten_models_with_awkward_names(name):
    figure = draw(name, made_up(TEN, {"$x^$" + "M" * 76: "choice"}, n=30))
    assert_nothing_overlaps_or_is_clipped(figure)
    written = "".join(legend(figure) + words(figure)).replace("\n", "")
    assert all(model in written for model in TEN)
    assert "n = 30" in written
    assert "small" not in written


def test_the_frontier_says_when_its_adapters_ran_on_other_samples():
    tables = made_up()
    assert "Cut + adapter" in legend(draw("frontier", tables))
    figure = draw("frontier", tables | {"recovery": made_up(n=30)["recovery"]})
    assert "Cut + adapter (n = 30)" in legend(figure) and "smolvlm-256m, n = 8 (n is small)" in words(figure)


@pytest.mark.parametrize(("n", "is_drawn"), [(29, False), (30, True)])
def test_few_samples_get_no_band_that_could_flatten_a_curve(n, is_drawn):
    tables = made_up(datasets=SHAPES, n=n)
    entropy = draw("geometry", tables | {"geometry": tables["geometry"].with_columns(high=1e4)}).axes[0]
    assert (entropy.get_ylim()[1] > 1e3) == is_drawn


def test_truncation_draws_the_table_and_its_controls():
    tables = made_up(datasets=SHAPES, n=30)
    base, truth, divergence = draw("truncation", tables).axes
    rows = tables["truncation"].filter(metric="choice_match", against="truth")
    assert points(truth, "Choice match") == pytest.approx(rows.select("cut", "mean").to_numpy())
    band = truth.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (rows["low"].min(), rows["high"].max())
    assert points(base, "Chance")[0, 1] == 0.25
    for label, level in (("No image", 0.18), ("Wrong image", 0.12), ("Noise floor", 0.97)):
        marks = np.vstack([line.get_xydata() for line in base.lines if line.get_label() == label])
        assert list(marks[:, 1]) == [level, level]
        assert all(30 < x < base.get_xlim()[1] for x in marks[:, 0])
    assert divergence.lines[0].get_ydata()[[0, -1]] == pytest.approx([3, 0])


def test_several_models_meet_on_shares_of_their_own_depth():
    axes = draw("recovery", made_up({"small": 12, "large": 40}, SHAPES)).axes[0]
    assert list(points(axes, "small")[:, 0]) == list(points(axes, "large")[:, 0]) == [25, 50, 75]
    assert points(axes, "large")[1, 1] == pytest.approx(rise(20, 40, -0.15))


def test_geometry_rings_the_stabilisation_layer_where_there_is_one():
    entropy = draw("geometry", made_up(datasets=SHAPES)).axes[0]
    assert list(points(entropy, "Stabilisation layer")[0]) == list(points(entropy, "Image tokens")[10])
    assert len(points(entropy, "Text without the sink")) == 31


def test_heatmaps_share_a_scale_and_put_each_cell_in_its_place():
    figure = draw("substitution", made_up(datasets=SHAPES))
    image, text = (axes.images[0] for axes in figure.axes if axes.images)
    assert image.get_clim() == text.get_clim() == (0, 1)
    grid = text.get_array()
    assert grid[0, -1] == pytest.approx(0.1)
    assert (grid.mask == np.tri(8, k=-1, dtype=bool)).all()
    assert {label.get_text() for label in text.axes.get_xticklabels()} == {"8", "16", "24", "30"}
    assert points(figure.axes[-1], "Text, last position kept")[-1] == pytest.approx([30, 0.6])


def test_recovery_draws_the_paired_gain_and_style_alone():
    scores, gain, *_ = draw("recovery", made_up(datasets=SHAPES)).axes
    difference = points(scores, "With the adapter") - points(scores, "Without the adapter")
    assert points(gain, "Paired gain")[:, 1] == pytest.approx(difference[:, 1])
    style = [line.get_ydata()[0] for line in scores.lines if line.get_label() == "Cut 0: style alone"]
    assert style == [0.25, 0.15]


def test_decoding_keeps_adapted_and_unadapted_apart():
    without, adapted, spread = draw("decoding", made_up(datasets=SHAPES)).axes
    assert points(without, "Greedy")[1] == pytest.approx([15, rise(15, 30)])
    assert points(adapted, "Top-k")[1] == pytest.approx([15, 0.75 * rise(15, 30, -0.15)])
    assert points(spread, "With the adapter")[1] == pytest.approx([15, 0.17])


def test_the_frontier_prices_each_method_at_its_cut():
    tables = made_up(datasets=SHAPES)
    base, _, split = draw("frontier", tables).axes
    assert points(base, "Cut")[:, 0] == pytest.approx([60, 130, 210, 280, 360], abs=7)
    firsts = [points(base, method)[0, 0] for method in ("Cut + adapter", "FastV", "Random keep")]
    assert firsts == pytest.approx([130] * 3, abs=7) and len(set(firsts)) == 3
    assert [label.get_text() for label in base.child_axes[0].get_xticklabels()] == ["cut 0", "7", "15", "22", "30"]
    assert [part.get_paths()[0].vertices[:, 1].max() for part in split.collections] == [200, 540, 560]
    assert "Cut + adapter" not in legend(draw("frontier", tables | {"recovery": tables["recovery"].clear()}))


def with_an_answer(tables, **row):
    row = {"model": "smolvlm-256m", "dataset": "shapes", "metric": "choice_match", "against": "truth"} | row
    return tables | {"best_setting": pl.concat([tables["best_setting"], pl.DataFrame([row])], how="diagonal")}


def test_methods_stand_at_their_own_costs_with_their_names_the_bar_and_the_winner():
    winner = "Resolution(0.5, False)"
    figure = draw("methods", with_an_answer(made_up(datasets=SHAPES), setting=winner, recommended=True, retain=0.8))
    seconds, flops, decoder, agreement = figure.axes
    assert points(flops, "Resolution (baseline)") == pytest.approx(
        np.array([[50, 0.3], [100, 0.75 * (0.5**0.5 - 0.1)]])
    )
    assert points(seconds, "_Own")[:, 0] == pytest.approx([1.2, 2.4])
    assert points(decoder, "Base (unmodified)").tolist() == [[180, 0.75]]
    assert points(flops, "The bar: 80% of base")[0, 1] == pytest.approx(0.6)
    assert points(flops, "Confirmed, and the one to use")[:, 0].tolist() == [100]
    assert len(flops.texts) == 7 and [each.get_text() for each in flops.texts if each.get_weight() == "bold"] == [
        winner
    ]
    figure.draw_without_rendering()
    names = [Text.get_window_extent(each) for each in flops.texts]
    assert not any(one.overlaps(other) for one, other in combinations(names, 2))
    assert not any("bar" in line.get_label() for line in agreement.lines)


def test_each_combination_has_a_line_and_a_name_of_its_own():
    tables = made_up(datasets=SHAPES)
    settings = [
        vd.Then(vd.Resolution(scale), second) for second in (vd.FastV(0.5), vd.Pool(0.5)) for scale in (0.5, 0.25)
    ]
    old = [f"_Own({share}, {adapted})" for adapted in (False, True) for share in (0.4, 0.8)]
    for name in ("methods", "method_costs"):
        is_own = pl.col("method") == "_Own"
        changes = {"method": pl.when(is_own).then(pl.lit("Then")).otherwise("method"), "adapted": False}
        if name == "method_costs":
            entries = [json.dumps(as_entry(each)) for each in settings]
            changes["entry"] = pl.col("setting").replace_strict(old, entries, default=pl.col("entry"))
        tables[name] = tables[name].with_columns(
            pl.col("setting").replace(old, [each.label for each in settings]), **changes
        )
    figure = draw("methods", tables)
    lines = [line for line in figure.axes[0].lines if line.get_label().startswith("Resolution(…)+")]
    assert [line.get_label() for line in lines] == ["Resolution(…)+FastV(0.5)", "Resolution(…)+Pool(0.5)"]
    assert sorted(words(figure)).count("0.25") == 2 * len(figure.axes)
    assert lines[0].get_color() != lines[1].get_color() and all(len(line.get_xdata()) == 2 for line in lines)
    tables["methods"] = tables["methods"].filter(pl.col("setting") != settings[0].label)
    assert settings[1].label in words(draw("methods", tables))


def test_base_is_clear_of_the_edge_where_all_settings_cost_about_as_much():
    tables = made_up(datasets=SHAPES)
    tables["method_costs"] = tables["method_costs"].with_columns(pl.col("gflops") + 1e6)
    for axes in draw("methods", tables).axes:
        assert axes.get_xlim()[0] == 0 and axes.get_xlim()[1] > 1.05 * axes.dataLim.x1


@pytest.mark.parametrize(("base", "own", "is_drawn"), [(800, 9, False), (800, 10, True), (30, 2, False), (20, 2, True)])
def test_a_setting_that_a_search_barely_tried_is_not_drawn(base, own, is_drawn):
    tables = made_up(datasets=SHAPES, n=base)
    tables["methods"] = tables["methods"].with_columns(n=pl.when(method="Resolution").then(own).otherwise("n"))
    drawn = legend(draw("methods", tables))
    assert ("Resolution (baseline)" in drawn) == is_drawn and "_Own" in drawn


@pytest.mark.parametrize(
    ("metric", "label", "base"),
    [("anls", "ANLS", 0.375), ("relaxed_accuracy", "Relaxed accuracy", 0.375), ("mine.py:score", "Exact match", 0.75)],
)
def test_methods_are_drawn_by_the_metric_that_chose_the_best_setting(metric, label, base):
    tables = made_up(datasets={"charts": "short", "signs": "short"})
    for key in ("methods", "controls/methods"):
        halved = tables[key].with_columns(pl.col("mean", "low", "high") / 2)
        others = (halved.with_columns(metric=pl.lit(name)) for name in ("anls", "relaxed_accuracy"))
        tables[key] = pl.concat([tables[key], *others])
    charts, *_, signs = draw("methods", with_an_answer(tables, dataset="charts", metric=metric)).axes
    assert (charts.get_ylabel(), points(charts, "Base (unmodified)")[0, 1]) == (label, base)
    assert signs.get_ylabel() == "Exact match"


def test_every_metric_that_can_decide_has_a_label():
    assert {metric for metrics in TASK_METRICS.values() for metric in metrics} <= METRIC_LABELS.keys()


def test_reasoning_sets_chains_against_direct_answers():
    sections, *_, accuracy, _ = draw("reasoning", made_up()).axes
    assert points(sections, "Summary")[1, 1] == pytest.approx(rise(15, 30, -0.2))
    assert points(accuracy, "Direct answer")[1, 1] == pytest.approx(0.75 * rise(15, 30))
    assert points(accuracy, "Chain's conclusion")[1, 1] == pytest.approx(0.75 * rise(15, 30, 0.08))
    assert points(accuracy, "Chance")[0, 1] == 0.25


@pytest.mark.parametrize("name", ["truncation", "recovery", "frontier", "reasoning"])
def test_without_truth_or_controls(name):
    tables = made_up(datasets=SHAPES, truth=False)
    figure = draw(name, {key: table.clear() if "controls" in key else table for key, table in tables.items()})
    assert not any("truth" in axes.get_title("left") for axes in figure.axes)
    assert not {"No image", "Chance", "Cut 0: style alone"} & set(legend(figure))
    assert len(figure.axes[0].lines) >= 2


def test_one_dataset_without_truth_leaves_no_hole():
    kept = (pl.col("dataset") != "photos") | (pl.col("against") == "base")
    tables = made_up()
    figure = draw("truncation", {key: tables[key].filter(kept) for key in FIGURES["truncation"].tables})
    photos, _, base, truth, *_ = (axes.get_position() for axes in figure.axes)
    assert len(figure.axes) == 8
    assert (photos.y0, photos.y1) == pytest.approx((truth.y0, base.y1))


def test_a_search_that_timed_nothing_has_no_panel_of_time():
    untimed = {
        key: table.with_columns(pl.col("^latency_ms$") * None) for key, table in made_up(datasets=SHAPES).items()
    }
    assert draw("methods", untimed).axes[0].get_xlabel() == "GFLOPs per sample"


@pytest.mark.parametrize("name", FIGURES)
def test_null_means_are_said_to_be_missing(name):
    nulls = pl.col("^(mean|low|high|cv|retained)$") * None
    figure = draw(name, {key: table.with_columns(nulls) for key, table in made_up(datasets=SHAPES).items()})
    assert [text.get_text() for text in figure.axes[0].texts] == ["no values"]


@pytest.mark.parametrize("name", ["truncation", "recovery", "decoding", "reasoning"])
def test_a_single_cut_is_a_point_with_a_bar(name):
    tables = made_up(datasets=SHAPES, n=30)
    axes = draw(name, tables | {name: tables[name].filter(cut=15)}).axes[0]
    assert axes.lines[0].get_marker() == "o"
    (x, low), (_, high) = axes.collections[0].get_segments()[0]
    assert x == 15
    assert low < axes.lines[0].get_ydata()[0] < high
    assert list(axes.get_xticks()) == [15]


@pytest.mark.parametrize("name", FIGURES)
def test_absent_tables_give_a_figure_that_says_so(name, tmp_path):
    assert "Nothing to draw" in words(draw(name, {key: table.clear() for key, table in made_up().items()}))
    drawing(name, tmp_path).run()
    assert Image.open(tmp_path / "figures" / f"{name}.png").format == "PNG"


def test_the_stage_writes_the_same_png_and_pdf_each_time(tmp_path):
    job = drawing("truncation", tmp_path, made_up({r"$\nope$": 8}, SHAPES))
    outputs = [tmp_path / "figures" / f"truncation.{suffix}" for suffix in ("pdf", "png")]
    written = []
    for _ in range(2):
        job.run()
        written.append([path.read_bytes() for path in outputs])
    assert written[0] == written[1]
    assert written[0][0].startswith(b"%PDF")
    assert Image.open(outputs[1]).width > 1200
    assert sorted((tmp_path / "figures").iterdir()) == outputs + [each.with_stem("truncation_more") for each in outputs]
