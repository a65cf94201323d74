"""A test that asks for `family` runs on each, on a GPU if there is one."""

from functools import cache

import pytest

import tiny_models
from tiny_models import BUILDERS, save_tiny_model
from visual_depth import load_model


@pytest.fixture(scope="session")
def tiny_vlm(tiny_folder):
    return cache(lambda family: load_model(tiny_folder(family), dtype="float32"))


@pytest.fixture(params=BUILDERS)
def family(request):
    return request.param


@pytest.fixture
def llava(tiny_vlm):
    """Nine image tokens in a grid of three by three."""
    return tiny_vlm("llava")


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """A model of another family, depth and vocabulary than the tiny LLaVA."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny_models.DECODER, "num_hidden_layers", 2)
        return save_tiny_model("smolvlm", tmp_path_factory.mktemp("shallow"), seed=3)
