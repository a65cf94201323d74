"""A test that asks for `family` runs on each, on a GPU if there is one."""

from functools import cache

import pytest

from tiny_models import BUILDERS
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
