"""Unless it names some, an engine test runs on each family, on a GPU if there is one."""

import pytest
import torch

from oracle import Oracle
from tiny_models import BUILDERS, picture
from visual_depth import load_model

torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="session", params=BUILDERS)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def vlm(family, tiny_folder):
    return load_model(tiny_folder(family), dtype="float32")


@pytest.fixture(scope="session")
def oracle(family, tiny_folder, vlm):
    return Oracle.load(tiny_folder(family), vlm.model.device)


@pytest.fixture
def images():
    return [picture(1)]
