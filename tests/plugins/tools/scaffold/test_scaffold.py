"""`.ci/plugins` installs each kind and runs its tests. These need no build."""

import re
import runpy
import tomllib
import types

import numpy as np
import pytest
from click.testing import CliRunner

import tapeloom as tl
from tapeloom import testing
from tapeloom.extend import registry


def new_plugin(folder, *options):
    command = registry.find("commands", "new-plugin")
    return CliRunner().invoke(command, [str(folder), *options], catch_exceptions=False)


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Write a package, and register its entry point's module under the distribution's name."""
    monkeypatch.chdir(tmp_path)
    names = []

    def write(name, *options):
        assert new_plugin(name, *options).exit_code == 0
        project = tomllib.loads((tmp_path / name / "pyproject.toml").read_text())["project"]
        (module,) = project["entry-points"]["tapeloom"].values()
        contents = runpy.run_path(str(tmp_path / name / "src" / module / "__init__.py"))
        tl.register(types.SimpleNamespace(**contents), project["name"])
        names.append(project["name"])
        return module

    yield write
    for name in names:
        registry.unregister(name)


def run_readme(folder):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (folder / "README.md").read_text("utf-8"))
    exec(example, {})


@pytest.mark.parametrize("kind", ["layer", "cell", "activation", "optimizer", "serializer"])
def test_each_kind_conforms_and_its_readme_runs(generate, kind, tmp_path):
    assert generate("tapeloom-my-thing", "--kind", kind) == "tapeloom_my_thing"
    testing.check("tapeloom-my-thing")
    run_readme(tmp_path / "tapeloom-my-thing")


def test_the_serializer_gives_metadata_back_with_its_types(generate):
    generate("mine", "--kind", "serializer")
    x = tl.Input("x", ("batch", 3))
    model = tl.Model(x, tl.layers.Dense(1)(x))
    model.metadata.update(shape=(1, 2), scale=np.float32(2), mean=np.float64(3), one=np.array(1))
    tl.save(model, "model.mine")
    assert repr(tl.load("model.mine").metadata) == repr(model.metadata)


@pytest.mark.parametrize(
    ("name", "module"),
    [("random", "random_plugin"), ("class", "class_plugin"), ("Dense", "dense"), ("none", "none")],
)
def test_an_awkward_name_shadows_nothing(generate, name, module, tmp_path):
    assert generate(name) == module
    run_readme(tmp_path / name)


@pytest.mark.parametrize("name", ["two words", "3d", "numpy", "tapeloom"])
def test_an_impossible_name_writes_nothing(name, tmp_path):
    with pytest.raises(tl.UsageError, match=name):
        new_plugin(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_existing_work_is_never_overwritten(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "README.md").write_text("notes")
    with pytest.raises(tl.UsageError, match="already exists"):
        new_plugin(tmp_path / "mine")
    assert (tmp_path / "mine" / "README.md").read_text() == "notes"
