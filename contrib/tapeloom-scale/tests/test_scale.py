import runpy
import types
from pathlib import Path

import numpy as np
import pytest

import tapeloom as tl
from tapeloom import testing
from tapeloom.extend import registry


@pytest.mark.parametrize("check", testing.checks("tapeloom-scale"), ids=str)
def test_conformance(check):
    check()


def test_version_2_carries_on_a_run_that_version_1_saved(tmp_path):
    batch = tuple(np.random.default_rng(0).normal(size=(2, 8, 3)))
    old = runpy.run_path(str(Path(__file__).with_name("version_1.py")))
    tl.register(types.SimpleNamespace(tapeloom_layers=old["tapeloom_layers"]), "tapeloom-scale")
    try:
        x = tl.Input("x", ("batch", 3))
        trainer = tl.Trainer(tl.Model(x, old["Scale"](start=0.5)(x, name="scale")), "mse", "adam")
        for _ in range(5):
            trainer.step(*batch)
        tl.save(trainer, tmp_path / "old.tape")
    finally:
        registry.unregister("tapeloom-scale")

    resumed = tl.load_trainer(tmp_path / "old.tape")
    assert resumed.model.graph.nodes[0].layer == tl.layers.Scale(initial=0.5)
    assert resumed.model.parameters["scale.weight"].shape == (3,)
    # Equal steps from here on show that Adam's moments came across too.
    assert [resumed.step(*batch) for _ in range(5)] == [trainer.step(*batch) for _ in range(5)]
    np.testing.assert_array_equal(resumed.model.parameters.flat, trainer.model.parameters.flat)
