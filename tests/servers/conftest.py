import pytest

from fake_server import FakeServer
from visual_depth.study import model


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Starts fake servers, and closes them after the test, which runs in a folder of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    started = []

    def start(*arguments, **options):
        started.append(FakeServer(*arguments, **options))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def next_run():
    """Makes this process forget what it has learnt of its servers, as a new run would not know it."""
    return model._served.clear
