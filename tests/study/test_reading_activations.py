from pathlib import Path

import numpy as np
import pytest

from in_process import make
from tiny_models import picture
from tiny_study import QUESTIONS
from visual_depth import InputError, load_model, read_activations
from visual_depth.data.prompts import INSTRUCTIONS
from visual_depth.data.stored_samples import StoredSamples


def ids():
    return [sample for sample, _ in read_activations("results", model="tiny", dataset="questions")]


def test_they_equal_the_models_own_states(copied):
    vlm, samples = load_model("./tiny"), StoredSamples(Path("results/samples/questions/evaluation.parquet"))
    for sample, (name, states) in zip(samples, read_activations("results", "tiny", "questions"), strict=True):
        live = vlm.states([picture(int(sample.truth[0]))], f"{sample.question}\n{INSTRUCTIONS['short']}")
        assert name == sample.id
        assert np.allclose(states.image, live.image, atol=1e-5) and np.allclose(states.text, live.text, atol=1e-5)


@pytest.mark.parametrize(("changes", "count"), [({"shard_size": 8}, 4), ({"datasets": [QUESTIONS | {"limit": 2}]}, 2)])
def test_shards_that_an_earlier_config_left_behind_are_not_read(copied, changes, count):
    make(copied.config | changes, "tables/geometry.parquet")
    assert len(ids()) == len(set(ids())) == count


def test_absent_damaged_and_outdated_files_are_refused(copied):
    with pytest.raises(InputError, match="It has those of tiny/questions"):
        read_activations("results", "tiny", "photos")
    first, second = sorted(Path("results/activations/tiny/questions").iterdir())
    second.write_bytes(second.read_bytes()[:100] + b"12345678" + second.read_bytes()[108:])
    with pytest.raises(InputError, match="is damaged"):
        ids()
    picture(99).save("0.png")
    make(copied.config, "samples/questions/evaluation.parquet")
    with pytest.raises(InputError, match="made for other samples"):
        ids()
    first.unlink()
    with pytest.raises(InputError, match="is missing"):
        ids()
