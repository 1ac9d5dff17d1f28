"""Really installed distributions, each of which may cost only its own features."""

import json

import pytest

from support import run_command
from support.distributions import install, run_script


def offering(*names):
    return f"""
@attrs.frozen
class Triple(tl.Activation):
    def forward(self, xp, x):
        return 3 * x

    def slope(self, xp, x, y):
        return 0 * x + 3

@tl.hookimpl
def tapeloom_activations():
    return dict.fromkeys({names!r}, Triple)
"""


def hook(signature, body):
    return f"@tl.hookimpl\ndef {signature}:\n    {body}\n"


BROKEN = {
    "raises": ("raise RuntimeError('no licence')", "RuntimeError: no licence"),
    "exits": ("raise SystemExit(3)", "SystemExit: 3"),
    "bad-syntax": ("def", "SyntaxError"),
    "misspelt": (hook("tapeloom_layer()", "return {}"), "Did you mean 'tapeloom_layers'"),
    "unmarked": ("def tapeloom_layers(): return {}", "lacks the @tapeloom.hookimpl"),
    "bad-signature": (hook("tapeloom_layers(register)", "pass"), "register"),
    "hook-exits": (hook("tapeloom_layers()", "raise SystemExit"), "SystemExit"),
    "returns-a-list": (hook("tapeloom_layers()", "return [1]"), "must return a dict"),
    "returns-rubbish": (hook("tapeloom_layers()", "return {'A': 1}"), "not a Layer"),
    "too-new": ("TAPELOOM_API = 99", "needs plugin API 99"),
}
OTHERS = {
    "healthy": offering("Triple"),
    "takes-relu": offering("ReLU"),
    "rival-one": offering("Contested", "OnlyOne"),
    "rival-two": offering("Contested"),
    "lazy": hook("tapeloom_commands()", "return {'gone': tl.Lazy('no_such_module:command')}"),
    "greedy": """
        class Greedy(tl.Serializer):
            suffixes = (".tape",)

            @classmethod
            def recognises(cls, path, head):
                return True

        @tl.hookimpl
        def tapeloom_serializers():
            return {"Tape": Greedy}
    """,
}
BUILT_IN_WORK = """
    import numpy as np
    import tapeloom as tl

    x = tl.Input("x", ("batch", "time", 3))
    model = tl.Model(x, tl.layers.Dense(2, "relu")(tl.layers.GRU(4)(x)))
    data = np.ones((8, 5, 3)), np.ones((8, 5, 2))
    for steps in (2, 4):
        trainer = tl.Trainer(model, "mse", "adam", metrics=["mae"], schedule="constant")
        trainer.fit(data, max_steps=steps, validation=data, checkpoints="run")
    for name in ("a.tape", "a.npz"):
        tl.save(trainer, name)
        tl.load_weights(model, name)
    tl.load_trainer("a.tape").step(*data)
    assert not hasattr(tl.layers, "__wrapped__")
    print(tl.load("run").stream().step(data[0][:, 0]).tobytes().hex())
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    # A broken plugin's working hook must be dropped along with the rest of it.
    sources = {name: f"{offering(f'From_{name}')}\n{case[0]}" for name, case in BROKEN.items()}
    return install(tmp_path_factory.mktemp("plugins"), sources | OTHERS)


@pytest.fixture(scope="module")
def listing(environment):
    records = json.loads(run_command("plugins", "--json", env=environment).stdout)["plugins"]
    return {record["distribution"]: record for record in records}


@pytest.mark.parametrize("name", BROKEN)
def test_the_listing_says_why_a_plugin_failed(listing, name):
    assert BROKEN[name][1] in listing[name]["error"]
    assert (listing[name]["version"], listing[name]["provides"]) == ("1.2", {})


def test_the_listing_shows_what_the_others_provide(listing):
    assert all(listing[name]["error"] is None for name in ["tapeloom", *OTHERS])
    assert listing["healthy"]["provides"] == {"activations": ["Triple"]}
    assert listing["healthy"]["notes"] == []
    assert "Use 'takes-relu:ReLU'" in listing["takes-relu"]["notes"][0]
    assert "'rival-one:Contested' and 'rival-two:Contested'" in listing["rival-two"]["notes"][0]
    assert "no_such_module" in listing["lazy"]["notes"][0]


def test_the_program_works_among_broken_plugins(environment):
    text = run_command("plugins", env=environment).stdout
    assert "raises (raises 1.2)\n  FAILED: RuntimeError: no licence\n" in text
    assert "new-plugin" in run_command("--help", env=environment).stdout
    result = run_command("check", "raises", env=environment, check=False)
    assert result.returncode == 1
    assert "no licence" in result.stdout


def test_each_costs_only_its_own_features(environment, tmp_path):
    script = """
        import pytest
        import tapeloom as tl

        x = tl.Input("x", ("batch", 1))

        def model(name):
            return tl.Model(x, tl.layers.Activation(name)(x), backend="numpy")

        for name in ("triple", "only_one", "rival-two:Contested", "takes-relu:ReLU"):
            tl.save(model(name), "a.tape")
            assert tl.load("a.tape", backend="numpy").predict([[-1]]) == -3
        assert model("relu").predict([[-1]]) == 0
        with pytest.raises(tl.PluginError, match="rival-one:Contested.*rival-two:Contested"):
            model("Contested")
        with pytest.raises(tl.UsageError, match="did not load: RuntimeError: no licence"):
            model("From_raises")
    """
    run_script(script, environment, tmp_path)


def test_registering_an_installed_plugin_gives_it_back_a_built_in_s_name(environment, tmp_path):
    script = """
        import takes_relu
        import tapeloom as tl
        from tapeloom.extend import registry

        tl.register(takes_relu, "takes-relu")
        assert tl.activations.ReLU is takes_relu.Triple
        assert [e.provider for e in registry.entries("activations")].count("takes-relu") == 1
    """
    run_script(script, environment, tmp_path)


def test_a_plugin_that_a_local_file_hides_is_named(environment, tmp_path):
    (tmp_path / "healthy.py").write_text("FACTOR = 3")
    script = """
        import pytest
        import tapeloom as tl

        with pytest.raises(tl.UsageError, match=r"healthy.py'> has no hook.*rename the file"):
            tl.layers.Activation("triple")
    """
    run_script(script, environment, tmp_path)


def test_a_program_of_built_ins_gives_the_same_bits(environment, tmp_path_factory):
    expected = run_script(BUILT_IN_WORK, None, tmp_path_factory.mktemp("alone"))
    # Even once a listing has loaded every plugin.
    script = f"    import tapeloom; dir(tapeloom.layers)\n{BUILT_IN_WORK}"
    assert run_script(script, environment, tmp_path_factory.mktemp("among")) == expected


def test_a_slow_plugin_is_not_imported_for_work_on_built_ins(tmp_path):
    slow = "import time\nopen('imported', 'w').close()\ntime.sleep(5)\n" + offering("Slow")
    environment = install(tmp_path, {"slow": slow})
    run_script(BUILT_IN_WORK, environment, tmp_path)
    run_command("inspect", "a.tape", env=environment, cwd=tmp_path)
    assert not (tmp_path / "imported").exists()
    run_script("import tapeloom; tapeloom.activations.Slow", environment, tmp_path)
    assert (tmp_path / "imported").exists()


@pytest.mark.parametrize(("setting", "rival"), [("Healthy, raises", None), ("*", "disabled")])
def test_plugins_can_be_disabled(environment, setting, rival):
    environment = environment | {"TAPELOOM_DISABLE_PLUGINS": setting}
    records = json.loads(run_command("plugins", "--json", env=environment).stdout)["plugins"]
    states = {record["name"]: record["error"] and record["error"].split()[0] for record in records}
    found = [states[name] for name in ("healthy", "raises", "rival_one", "dense")]
    assert found == ["disabled", "disabled", rival, None]


def test_failures_can_be_made_fatal(environment):
    result = run_command("plugins", env=environment | {"TAPELOOM_STRICT_PLUGINS": "1"}, check=False)
    assert result.returncode == 1
    assert "Plugin 'bad_syntax' failed: SyntaxError" in result.stderr
