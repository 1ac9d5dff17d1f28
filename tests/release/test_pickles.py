"""Pickles that the releases wrote load, and behave as they did then."""

import importlib
import json
import subprocess
import sys

import pytest
from release.cases import RELEASES, assert_as_recorded, label, recorded

# The pickle is the first to import Tapeloom, as in a program that only loads a model.
LOAD = """
import json, pathlib, pickle, sys

folder, name = sys.argv[1:]
assert "tapeloom" not in sys.modules
loaded = pickle.loads(pathlib.Path(folder, "pickles", f"{name}.pickle").read_bytes())
sys.path.append(str(pathlib.Path(folder).parent))
import cases

print(json.dumps(cases.plain(cases.PICKLES[name](loaded))))
"""


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in recorded(release, "pickles")],
    ids=label,
)
def test_a_pickle_loads_in_a_fresh_process(release, name):
    if name in ("classifier", "regressor"):
        pytest.importorskip("sklearn")
    command = [sys.executable, "-c", LOAD, release, name]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "TapeloomWarning" not in result.stderr
    assert_as_recorded(json.loads(result.stdout), recorded(release, "pickles")[name])


def test_an_old_path_that_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tapeloom_plugins.dense.nothing")
