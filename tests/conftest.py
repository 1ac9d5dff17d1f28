import gc
import os
import sys
from pathlib import Path

import hypothesis
import pytest

from support import BACKENDS

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded_references():
    """Seed PyTorch and ONNX Runtime, which would draw other numbers in each process."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)
    if "onnxruntime" in sys.modules:
        sys.modules["onnxruntime"].set_seed(0)


@pytest.fixture
def no_collection():
    """Keep garbage until the test ends. An interrupt that lands in a finalizer would be lost."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def shared_data():
    """The folder of other people's files and reference values."""
    if not os.environ.get("TAPELOOM_TEST_DATA"):
        pytest.skip("TAPELOOM_TEST_DATA does not name the folder of reference data")
    return Path(os.environ["TAPELOOM_TEST_DATA"])


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of each CPU backend that is installed."""
    return request.param


@pytest.fixture(scope="session")
def torch():
    module = pytest.importorskip("torch", reason="PyTorch, the reference, is not installed")
    module.set_num_threads(1)
    return module


@pytest.fixture
def register():
    """Register things by kind, as a script would, for one test."""
    import tapeloom as tl
    from tapeloom.extend import registry

    names = []

    def add(name="local", **things):
        hooks = {
            f"tapeloom_{kind}": staticmethod(tl.hookimpl(lambda named=named: named))
            for kind, named in things.items()
        }
        tl.register(type("Plugin", (), hooks), name)
        names.append(name)

    yield add
    for name in names:
        registry.unregister(name)
