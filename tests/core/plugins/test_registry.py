"""Names, registered objects and plugins' own hooks."""

import subprocess
import sys
import types
from importlib import metadata

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from tapeloom.extend import describe, hookspec, registry


@attrs.frozen
class Double(tl.Activation):
    def forward(self, xp, x):
        return 2 * x


def test_importing_tapeloom_loads_no_plugin():
    script = "import sys, tapeloom; sys.exit('tapeloom_plugins' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["CrossEntropy", "cross_entropy", "tapeloom:crossentropy"])
def test_case_and_underscores_do_not_matter(name):
    assert registry.find("losses", name) is tl.losses.CrossEntropy


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(tl.TapeloomError, match="Did you mean 'LSTM'"):
        _ = tl.layers.LSMT
    assert not hasattr(tl.layers, "LSMT")


def test_a_registered_object_shows_in_its_namespace_until_it_is_removed(register):
    register(activations={"Double": Double})
    assert tl.activations.Double is Double
    assert "Double" in dir(tl.activations)
    registry.unregister("local")
    assert not hasattr(tl.activations, "Double")


def test_a_registered_name_wins_over_a_built_in_until_it_is_removed(register):
    built_in = tl.activations.ReLU
    assert type(tl.layers.Dense(2, "relu").activation) is built_in
    register(activations={"ReLU": Double})
    assert tl.activations.ReLU is Double
    assert type(tl.layers.Dense(2, "relu").activation) is Double
    assert type(tl.layers.Dense(2, "tapeloom:relu").activation) is built_in
    registry.unregister("local")
    assert tl.activations.ReLU is built_in


def test_tapeloom_s_own_code_keeps_its_built_ins(register, tmp_path):
    pytest.importorskip("onnx")
    rows, x = normal(4, 3), tl.Input("x", ("batch", 3))
    model = chain(x.shape, tl.layers.Dense(3, "tanh"), tl.layers.RMSNorm(), backend="numpy")
    tl.save(model, tmp_path / "a.onnx")
    register(
        activations={"Tanh": Double}, layers=dict.fromkeys(["Dense", "Add"], tl.layers.Subtract)
    )
    imported = tl.load(tmp_path / "a.onnx", backend="numpy")
    np.testing.assert_allclose(imported.predict(rows), model.predict(rows), atol=1e-6)
    wired = tl.Model(x, np.tanh(x) + x, backend="numpy")
    np.testing.assert_allclose(wired.predict(rows), np.tanh(rows) + rows, atol=1e-6)
    assert describe(tl.layers.Dense())["provider"] == "tapeloom"


def test_a_task_passes_on_its_user_s_names(register):
    register(activations={"ReLU": Double})
    nodes = tl.tasks.TableRecipe(activation="relu").trainer(3, 0, backend="numpy").model.graph.nodes
    assert Double() in [getattr(node.layer, "activation", None) for node in nodes]


def test_a_registered_format_wins_a_built_in_s_suffix(register, tmp_path):
    class Mine(tl.Serializer):
        suffixes = (".npz",)

        def write(self, snapshot, file):
            file.write(b"mine")

    register(serializers={"Mine": Mine})
    tl.save(chain(("batch", 1), tl.layers.Dense(1), backend="numpy"), tmp_path / "a.npz")
    assert (tmp_path / "a.npz").read_bytes() == b"mine"


def test_one_class_from_two_plugins_is_no_clash(register):
    register("first", activations={"Double": Double})
    register("bundle", activations={"Double": Double})
    assert tl.activations.Double is Double


def test_missing_metadata_is_named(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda **_: [])
    with pytest.raises(tl.PluginError, match="metadata, which is missing"):
        type(registry)().find("layers", "Dense")


def test_a_file_names_its_provider_so_that_a_built_in_cannot_shadow_it(register, tmp_path):
    register(activations={"ReLU": Double})
    tl.save(chain(("batch", 1), tl.layers.Activation("local:ReLU")), tmp_path / "a.tape")
    assert tl.load(tmp_path / "a.tape", backend="numpy").predict([[-1]]) == -2
    registry.unregister("local")
    with pytest.raises(tl.TapeloomError, match=r"distribution 'local'.*Install or register it"):
        tl.load(tmp_path / "a.tape")


def test_saving_an_unregistered_class_says_how_to_register_it(tmp_path):
    with pytest.raises(tl.PluginError, match=r"Double is not registered.*tapeloom_activations"):
        tl.save(chain(("batch", 1), tl.layers.Activation(Double())), tmp_path / "a.tape")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("things", "words"),
    [
        ({"name": "tapeloom"}, "cannot be a plugin's name"),
        ({"activation": {}}, "Did you mean 'tapeloom_activations'"),
        ({"layers": {"Double": Double}}, "not a Layer"),
        ({"activations": {"a:b": Double}}, "has a colon"),
    ],
)
def test_a_faulty_object_is_refused_and_leaves_nothing_behind(register, things, words):
    before = registry.plugins()
    with pytest.raises(tl.TapeloomError, match=words):
        register(**things)
    assert registry.plugins() == before


def test_a_plugin_can_declare_a_hook_for_others(register):
    class Hooks:
        @hookspec
        def tapeloom_colours(self):
            pass

    tl.register(types.SimpleNamespace(TAPELOOM_HOOKSPECS=Hooks), "host")
    registry.unregister("host")
    register(colours={"red": "#f00"})
    assert registry.find("colours", "red") == "#f00"
