import random
from collections import Counter

import pytest

from data.sample_files import by_id, entry, png, refusal, samples, write
from visual_depth.data.sources import survey


def questions(rows):
    """A table of (image number, subset, split). Each row has its own copy of the image."""
    for index, (image, _, _) in enumerate(rows):
        write(f"{index}.png", png(image))
    body = [f"{index}.png,Q{index}?,x,{subset},{split}" for index, (_, subset, split) in enumerate(rows)]
    return write("t.csv", "\n".join(["image,question,answer,subset,split", *body]))


def ids(dataset, split="evaluation", seed=0):
    return [sample.id for sample in samples(dataset, split, seed)]


@pytest.fixture
def uneven():
    subsets = ["Big One"] * 30 + ["middle"] * 8 + ["small"] * 2
    return questions([(number, subset, "") for number, subset in enumerate(subsets)])


def test_a_larger_limit_extends_a_smaller_one_and_every_prefix_is_spread(uneven):
    whole = samples(entry("table", uneven))
    assert len({sample.id for sample in whole}) == 40
    for limit in (1, 7, 100):
        assert samples(entry("table", uneven, limit=limit)) == whole[:limit]
    assert Counter(sample.subset for sample in whole[:3]) == {"Big One": 1, "middle": 1, "small": 1}
    assert Counter(sample.subset for sample in whole[:12]) == {"Big One": 5, "middle": 5, "small": 2}


def test_the_draw_follows_the_seed_and_nothing_else(uneven):
    plain = entry("table", uneven, limit=9)
    for change in ({"name": "other"}, {"task": "caption"}, {"prompt": "Say."}, {"train_limit": 20}):
        assert ids(plain.model_copy(update=change)) == ids(plain)
    assert set(ids(plain, seed=1)) != set(ids(plain))


def test_subsets_and_size(uneven):
    chosen = entry("table", uneven, subsets=["big_one", "SMALL"], size=32)
    assert Counter(sample.subset for sample in samples(chosen)) == {"Big One": 30, "small": 2}
    assert "unknown subset 'midle'; the nearest is 'middle'" in refusal(entry("table", uneven, subsets="midle"))
    assert "`size` is 41, but the source has 40" in refusal(entry("table", uneven, size=41))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("splits", "limit"), [([""], None), ([""], 4), (["train", "test", "Train"], None)])
def test_training_and_evaluation_never_share_an_image(seed, splits, limit):
    rng = random.Random(seed)
    source = questions([(rng.randrange(16), rng.choice("ab"), rng.choice(splits)) for _ in range(32)])
    dataset = entry("table", source, limit=limit, train_limit=5)
    evaluation, training = samples(dataset, seed=seed), samples(dataset, "training", seed)
    assert evaluation
    assert 0 < len(training) <= 5
    assert not {sample.images for sample in evaluation} & {sample.images for sample in training}
    overview = survey(dataset, seed)
    assert (overview.evaluation, overview.training) == (len(evaluation), len(training))


def test_training_takes_whole_images_so_that_evaluation_keeps_the_rest():
    write("t.csv", "\n".join(["image,question", *(f"{number % 5}.png,?" for number in range(50))]))
    for number in range(5):
        write(f"{number}.png", png(number))
    overview = survey(entry("table", "t.csv", train_limit=20), 0)
    assert (overview.evaluation, overview.training) == (30, 20)


def test_a_training_split_is_used_whole_less_the_images_of_evaluation():
    source = questions([(0, "", "test"), (1, "", "val"), (1, "", "train"), (2, "", "train"), (3, "", "train")])
    assert set(by_id(entry("table", source))) == {"row-1", "row-2"}
    assert set(by_id(entry("table", source), "training")) == {"row-4", "row-5"}


def test_train_limit_leaves_the_evaluation_files_alone(uneven):
    few, many = (survey(entry("table", uneven, limit=5, train_limit=count), 0) for count in (2, 9))
    assert few.files == many.files
    assert [len(files) for files in (few.files, few.training_files, many.training_files)] == [6, 3, 10]
    assert set(many.files) & set(many.training_files) == {uneven}


def test_a_split_left_empty_is_explained(uneven):
    assert "nothing is left for training: limit 40" in refusal(entry("table", uneven, limit=40, train_limit=1))
    assert "leaves none of the 40 samples for evaluation" in refusal(entry("table", uneven, train_limit=40))
