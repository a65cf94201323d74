from collections import Counter

import numpy as np
import pytest
from PIL import ImageColor
from scipy import ndimage

from data.sample_files import entry, samples
from visual_depth.data.formats.demo import COLOURS
from visual_depth.data.images import open_image
from visual_depth.data.sources import check_samples, survey


@pytest.mark.parametrize("task", ["caption", "short", "choice"])
def test_the_demo_is_seeded_extends_and_keeps_its_splits_apart(task):
    dataset = entry("demo", task=task, limit=10, train_limit=8)
    check_samples(dataset, 0)
    evaluation, training = samples(dataset), samples(dataset, "training")
    assert len({sample.id for sample in evaluation + training}) == 18
    assert len({sample.image_key for sample in evaluation + training}) == 18
    assert all(sample.truth and bool(sample.question) == (task != "caption") for sample in evaluation)
    assert samples(entry("demo", task=task)) == evaluation[:8]
    assert samples(dataset, seed=1)[-1].images != evaluation[-1].images


def test_the_demo_has_any_size_and_trains_only_when_asked():
    plain, large = survey(entry("demo"), 0), survey(entry("demo", limit=500, train_limit=400), 0)
    assert (plain.task, plain.evaluation, plain.training, plain.files) == ("caption", 8, 0, [])
    assert (large.evaluation, large.training) == (500, 400)


def test_shape_answers_are_balanced_and_agree_with_the_pixels():
    drawn = samples(entry("demo", task="choice", limit=24))
    assert Counter(sample.truth[0] for sample in drawn) == dict.fromkeys("ABCD", 6)
    for sample in drawn:
        pixels = np.asarray(open_image(sample.images[0]))
        blobs, count = ndimage.label(pixels.min(axis=2) < 200, np.ones((3, 3)))
        filled = (blobs[ndimage.find_objects(blobs)[0]] == 1).mean()
        shares = {"square": 1, "circle": 0.785, "triangle": 0.5, "star": 0.385}
        colour = tuple(np.median(pixels[blobs == 1], axis=0))
        seen = {
            "count": ("one", "two", "three", "four")[count - 1],
            "shape": min(shares, key=lambda shape: abs(shares[shape] - filled)),
            "colour": next(name for name, code in COLOURS.items() if ImageColor.getrgb(code) == colour),
        }
        assert len(set(sample.choices)) == 4
        assert sample.choices["ABCD".index(sample.truth[0])] == seen[sample.subset]


def test_chart_values_agree_with_the_bars():
    for sample in samples(entry("demo", task="short", limit=12)):
        pixels = np.asarray(open_image(sample.images[0])).astype(int)
        coloured = np.ptp(pixels, axis=2) > 50
        values = [coloured[:, x].sum() / 3.3 for x in (106, 256, 406)]
        if sample.subset != "tallest":
            candidates = [max(values)] if sample.subset == "highest" else values
            assert min(abs(value - int(sample.truth[0])) for value in candidates) < 0.6
