"""Pickles that release 0.1.0 wrote load, and behave as they did then."""

import importlib
import json
import subprocess
import sys

import pytest
from release.version_0_1_0.cases import FOLDER, PICKLES, assert_as_recorded, recorded

# The pickle is the first to import Tapeloom, as in a program that only loads a model.
LOAD = """
import json, pathlib, pickle, sys

folder, name = sys.argv[1:]
assert "tapeloom" not in sys.modules
loaded = pickle.loads(pathlib.Path(folder, "pickles", f"{name}.pickle").read_bytes())
sys.path.append(folder)
import cases

print(json.dumps(cases.plain(cases.PICKLES[name](loaded))))
"""


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_loads_in_a_fresh_process(name):
    if name in ("classifier", "regressor"):
        pytest.importorskip("sklearn")
    command = [sys.executable, "-c", LOAD, FOLDER, name]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "TapeloomWarning" not in result.stderr
    assert_as_recorded(json.loads(result.stdout), recorded("pickles")[name])


def test_an_old_path_that_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tapeloom_plugins.dense.nothing")
