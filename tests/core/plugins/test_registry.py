"""Names, registered objects and plugins' own hooks."""

import subprocess
import sys
import types

import attrs
import pytest

import tapeloom as tl
from support import chain
from tapeloom.extend import hookspec, registry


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
