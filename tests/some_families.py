"""Narrows an engine test to some families, where the others would run the same code."""

import pytest


def on_families(*names):
    return pytest.mark.parametrize("family", names, indirect=True, scope="session")


on_one_family = on_families("llava")
