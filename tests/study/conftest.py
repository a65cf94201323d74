import pytest


@pytest.fixture
def study(copied):
    return copied
