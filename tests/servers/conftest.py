import pytest

from fake_server import FakeServer


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Starts fake servers, and closes them after the test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    started = []

    def start(*arguments, **options):
        started.append(FakeServer(*arguments, **options))
        return started[-1]

    yield start
    for server in started:
        server.close()
