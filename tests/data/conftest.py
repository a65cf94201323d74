import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    """Tests name their files as a user would: relative to the working folder."""
    monkeypatch.chdir(tmp_path)
