import gc
import os
import shutil
from contextlib import chdir
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

# Hides a CPU's bfloat16, so that `dtype: auto` is float32 and replies can be held against the oracle's on any machine.
# engine/test_cpu_kernels.py runs again without this limit.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")

# At the default, collections among torch's objects take a twelfth of the tests' time.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These start a workflow or a browser, download a model, simulate many studies or draw many figures.
SLOW = (
    *("workflow/", "cluster/", "figures/", "report/", "export/", "test_real_model", "test_benchmarks_run"),
    *(
        "models/test_studies",
        "methods/test_stage",
        "methods/test_tutorial",
        "engine/test_shipping",
        "data/test_lmms",
        "data/test_benchmarks",
    ),
    *(
        "decisions/test_retention",
        "decisions/test_races",
        "decisions/test_error_rates",
        "decisions/test_claims",
        "decisions/test_best_setting_shown",
    ),
)
# The other folders then fill the gaps, and the processes end together.
SLOWEST_FIRST = ("cluster", "workflow", "servers", "models", "decisions", "methods", "study")
# The plainest family, and the one with the most of its own.
QUICK_FAMILIES = ("llava", "qwen3_vl")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (*SLOWEST_FIRST, item.path.parent.name).index(item.path.parent.name))
    for item in items:
        family = item.callspec.params.get("family", "llava") if hasattr(item, "callspec") else "llava"
        if family not in QUICK_FAMILIES or item.path.relative_to(Path(__file__).parent).as_posix().startswith(SLOW):
            item.add_marker("slow")
        # The tests of a folder share costly fixtures, so one process runs them all.
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays, so no later collection need look at it.


@pytest.fixture(autouse=True)
def usual_threads():
    """`plan` gives torch every core, and threads that wait for a busy one would slow all the later tests."""
    import torch

    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "reference.json").exists():
        pytest.skip("the reference outputs and sample datasets are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Gives the folder of a family's tiny random model."""
    from tiny_models import save_tiny_model

    return cache(lambda family, seed=0: save_tiny_model(family, tmp_path_factory.mktemp(family), seed))


@pytest.fixture(scope="session")
def unbroken(tiny_folder, tmp_path_factory):
    """The short study, run in this process and undisturbed."""
    from in_process import make
    from tiny_study import SHORT, TinyStudy

    study = TinyStudy(tmp_path_factory.mktemp("unbroken"), tiny_folder("llava"), **SHORT)
    with chdir(study.folder):
        make(study.config, "tables/truncation.parquet", "tables/recovery.parquet")
    return study


@pytest.fixture(scope="session")
def every_stage(tiny_folder, tmp_path_factory):
    """Every stage that a table of short questions can take, run in this process."""
    from in_process import jobs_of, make
    from tiny_study import TinyStudy

    settings = {"substitution": {"step": 4}, "recovery": {"cuts": [2], "rank": 2}, "shard_size": 3}
    study = TinyStudy(tmp_path_factory.mktemp("every") / "study", tiny_folder("llava"), **settings)
    with chdir(study.folder):
        study.tables = [path for path in jobs_of(study.config).targets if path.startswith("tables/")]
        make(study.config, *study.tables, "figures/truncation.png")
    return study


@pytest.fixture
def copied(every_stage, tmp_path, monkeypatch):
    """A copy of that study under another path, which is the working folder."""
    monkeypatch.chdir(shutil.copytree(every_stage.folder, tmp_path / "moved here"))
    return every_stage
