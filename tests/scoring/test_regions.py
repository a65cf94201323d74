"""Boxes and points, the frames of their coordinates, and the choice of a metric."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from visual_depth.scoring.conventions import Conventions
from visual_depth.scoring.coordinates import rescaled
from visual_depth.scoring.default_metric import Reference, default_metric
from visual_depth.scoring.replies import Context, scored

SIZE = (2000, 1000)
PAGE = "# Statement\n\nThe amount that is due for this month is 1037 and it is payable within 30 days."
seeded = settings(max_examples=60, deadline=None, derandomize=True)


def rows_of(text, base, truth=(), scale=1, size=SIZE, asks_for="coordinates"):
    shared = {"sample": "a", "form": "short", "section": None, "task": "short", "truth": list(truth)}
    shared |= {"asks_for": asks_for, "image_size": size}
    return [shared | {"control": "base", "text": base}, shared | {"control": None, "text": text, "image_scale": scale}]


def score(*given, **options):
    rows = rows_of(*given, **options)
    return scored(rows, "", Context(conventions=Conventions.of(rows)))[1]


@pytest.mark.parametrize(
    ("text", "doubled"),
    [
        ('[{"bbox_2d": [10, 20, 30, 40], "label": "7"}]', '[{"bbox_2d": [20, 40, 60, 80], "label": "7"}]'),
        ('{"boxes": [[1, 2, 3, 4], [5, 6, 7, 8]]}', '{"boxes": [[2, 4, 6, 8], [10, 12, 14, 16]]}'),
        ("<|box_start|>(10,20),(30,40)<|box_end|>", "<|box_start|>(20,40),(60,80)<|box_end|>"),
        ("It is at [1.5, 2.25].", "It is at [3.0, 4.50]."),
        ("click(x=10, y=20)", "click(x=20, y=40)"),
        ('<point x="10" y="20">a cup</point>', '<point x="20" y="40">a cup</point>'),
        ('{"x": 1, "y": 2, "width": 3, "height": 4, "n": 5}', '{"x": 2, "y": 4, "width": 6, "height": 8, "n": 5}'),
        ('{"xmin": 1, "ymin": 2, "xmax": 3, "ymax": 4}', '{"xmin": 2, "ymin": 4, "xmax": 6, "ymax": 8}'),
        ('{"left": 1, "top": 2, "right": 3, "bottom": 4}', '{"left": 2, "top": 4, "right": 6, "bottom": 8}'),
        ('{"years": [[2013, 2016], [1, 2]], "box": [1, 2]}', '{"years": [[2013, 2016], [1, 2]], "box": [2, 4]}'),
        ('{"width": 3, "height": 4, "sizes": [1, 2, 3]}', '{"width": 3, "height": 4, "sizes": [1, 2, 3]}'),
    ],
)
def test_only_coordinates_are_rescaled(text, doubled):
    assert rescaled(text, 0.5) == doubled


@pytest.mark.parametrize(
    ("text", "reference", "iou"),
    [
        ("[1100, 0, 1300, 100]", "[1000, 0, 1200, 100]", 1 / 3),
        ('{"x": 1000, "y": 0, "w": 200, "h": 100}', "[1000, 0, 1200, 100]", 1),
        ('{"box_2d": [0, 1000, 100, 1200]}', "[1000, 0, 1200, 100]", 1),
        ("[[0, 0, 9, 9], [1000, 0, 1200, 100]]", "[[1000, 0, 1200, 100]]", 2 / 3),
        ('{"bbox": [1000, 0, 1200, 100], "label": "cat"}', '{"bbox": [1000, 0, 1200, 100], "label": "dog"}', 0),
        ("(1100, 50)", "[1000, 0, 1200, 100]", 1),
        ("(1300, 50)", "[1000, 0, 1200, 100]", 0),
        ("(1120, 55)", "(1100, 50)", 1),
        ("(1200, 50)", "(1100, 50)", 0),
        ("[0, 0, 2000, 1000]", "(1100, 50)", 0),
        ("I see none.", "[1000, 0, 1200, 100]", 0),
    ],
)
def test_known_overlaps(text, reference, iou):
    assert score(text, reference)["box_iou"] == pytest.approx(iou)


def test_a_box_in_a_shrunk_images_pixels_is_mapped_back_and_one_on_a_grid_is_not():
    base = "[100, 100, 600, 500]"
    in_pixels, on_a_grid = (score(text, base, scale=0.5) for text in ("[50, 50, 300, 250]", base))
    assert (in_pixels["text"], in_pixels["box_iou"]) == (on_a_grid["text"], on_a_grid["box_iou"]) == (base, 1)


def test_one_reply_that_is_wrong_by_the_scale_is_not_excused():
    base = "[100, 100, 600, 500]"
    texts = [base, base, "[50, 50, 300, 250]"]
    rows = [row | {"sample": n} for n, text in enumerate(texts) for row in rows_of(text, base, scale=0.5)]
    found = scored(rows, "", Context(conventions=Conventions.of(rows)))[1::2]
    assert [row["box_iou"] for row in found] == [1, 1, pytest.approx(0.136, abs=0.001)]


@pytest.mark.parametrize(
    ("reply", "truth"),
    [
        ("[100, 200, 300, 400]", "[200, 200, 600, 400]"),
        ("[200, 200, 600, 400]", "[100, 200, 300, 400]"),
        ("[0.1, 0.2, 0.3, 0.4]", "[200, 200, 600, 400]"),
        ("[10, 20, 30, 40]", "[200, 200, 600, 400]"),
        ("[600, 200, 1000, 400]", "[600, 200, 400, 200]"),
    ],
)
def test_replies_and_truths_may_each_be_in_pixels_or_on_a_grid(reply, truth):
    assert score(reply, reply, [truth])["box_iou_truth"] == pytest.approx(1)


def test_among_fields_a_box_is_one_field_that_scores_its_overlap():
    base = {"total": "9", "date": "1 May 2020", "shop": "A", "signature_box": [1000, 0, 1200, 100]}
    row = score(json.dumps(base | {"signature_box": [1100, 0, 1300, 100]}), json.dumps(base), asks_for=None)
    assert row["json_fields"] == pytest.approx((3 + 1 / 3) / 4)
    assert default_metric([Reference(json.dumps(base))], True, "short", None)[0] == "json_fields"


def test_the_points_of_a_chart_are_no_coordinates():
    row = score('{"x": 10, "y": 21}', '{"x": 10, "y": 20}', asks_for=None)
    assert row["json_fields"] == 0.5 and "box_iou" not in row


corners = st.lists(st.integers(1001, 1999), min_size=2, max_size=2, unique=True).map(sorted)
boxes = st.lists(st.tuples(corners, corners), min_size=1, max_size=4).map(
    lambda found: [{"bbox_2d": [xs[0], ys[0] - 1000, xs[1], ys[1] - 1000], "label": "a"} for xs, ys in found]
)


@seeded
@given(boxes, boxes, st.randoms())
def test_boxes_equal_themselves_in_any_order_and_losing_a_right_one_never_helps(wanted, spare, random):
    def iou(given):
        return score(json.dumps(given), json.dumps(wanted))["box_iou"]

    shuffled = [dict(reversed(each.items())) for each in random.sample(wanted, len(wanted))]
    assert iou(shuffled) == pytest.approx(1) and iou(shuffled[1:]) < 1
    assert 0 <= iou(spare) <= 1 and iou(shuffled + spare) < 1


@seeded
@given(st.text(), st.text())
def test_a_transcript_equals_itself_and_any_other_scores_from_0_to_1(text, other):
    assert 0 <= score(other, text, asks_for=None)["edit_similarity"] <= score(text, text)["edit_similarity"] == 1


@pytest.mark.parametrize(
    ("text", "asks_for", "are_truths", "task", "metric"),
    [
        ('[{"bbox_2d": [1, 2, 3, 4], "label": "a"}]', None, False, "short", "box_iou"),
        ("(10, 20)", "coordinates", True, "short", "box_iou"),
        ('[{"name": "click", "arguments": {"x": 1, "y": 2}}]', None, False, "short", "box_iou"),
        ("[2013, 2016]", None, True, "short", "json_fields"),
        ('{"total": 3}', None, True, "caption", "json_fields"),
        (PAGE, None, True, "open", "edit_similarity"),
        (PAGE, None, False, "short", "edit_similarity"),
        ("Dear Ann, thank you for the letter that you sent.", "transcript", True, "open", "edit_similarity"),
        ("A dog runs over the grass with a ball in its mouth.", None, True, "open", "semantic_similarity"),
        ("I see:\n1. a dog on the grass\n2. a ball in its mouth", None, False, "caption", "semantic_similarity"),
        ("A dog runs over the grass with a ball in its mouth.", None, False, "short", "edit_similarity"),
        ("7311", "transcript", True, "short", "answer_match"),
        ("7311", None, False, "short", "exact_match"),
    ],
)
def test_the_metric_follows_from_the_references(text, asks_for, are_truths, task, metric):
    assert default_metric([Reference(text, asks_for)] * 2 + [Reference("")], are_truths, task, None)[0] == metric
