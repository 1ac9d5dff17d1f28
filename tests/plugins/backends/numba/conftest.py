import pytest


@pytest.fixture
def eager_threads(monkeypatch):
    """Split even the smallest work, so that small shapes exercise the threaded paths."""
    from tapeloom_plugins.backends.numba.blocks import threads

    monkeypatch.setattr(threads, "_LEAST_COST", 1)
