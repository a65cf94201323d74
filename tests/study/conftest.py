import shutil
from contextlib import chdir

import pytest

from in_process import jobs_of, make
from tiny_study import TinyStudy


@pytest.fixture(scope="session")
def original(tiny_folder, tmp_path_factory):
    """Every stage that a table of short questions can take, run in this process."""
    settings = {"substitution": {"step": 4}, "recovery": {"cuts": [2], "rank": 2}, "shard_size": 3}
    study = TinyStudy(tmp_path_factory.mktemp("original") / "study", tiny_folder("llava"), **settings)
    with chdir(study.folder):
        study.tables = [path for path in jobs_of(study.config).targets if path.startswith("tables/")]
        make(study.config, *study.tables, "figures/truncation.png")
    return study


@pytest.fixture
def study(original, tmp_path, monkeypatch):
    """A copy of that study under another path, which is the working folder."""
    monkeypatch.chdir(shutil.copytree(original.folder, tmp_path / "moved here"))
    return original
