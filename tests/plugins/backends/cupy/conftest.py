import os
import sys

import pytest

import tapeloom as tl
from support import strict_cupy
from tapeloom.extend import registry


@pytest.fixture
def strict(monkeypatch):
    """The strict stand-in, in the place of CuPy."""
    monkeypatch.setitem(sys.modules, "cupy", strict_cupy.module())
    return sys.modules["cupy"]


@pytest.fixture(params=["strict", "gpu"])
def cupy(request):
    """The stand-in, and then CuPy itself on a GPU."""
    if request.param == "strict":
        return request.getfixturevalue("strict")
    try:
        return registry.find("backends", "cupy")().xp
    except tl.PluginError as error:
        if os.environ.get("TAPELOOM_TEST_GPU"):
            raise
        pytest.skip(f"There is no GPU: {error}")
