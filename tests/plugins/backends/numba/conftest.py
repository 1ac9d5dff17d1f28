import numpy as np
import pytest

from support import normal
from support.guarded import guarded_arenas


@pytest.fixture
def eager_threads(monkeypatch):
    """Split even the smallest work, so that small shapes exercise the threaded paths."""
    from tapeloom_plugins.backends.numba.blocks import threads

    monkeypatch.setattr(threads, "_LEAST_COST", 1)


@pytest.fixture
def agree(monkeypatch, eager_threads):
    """Check that kernels run, stay in bounds, and give the layers' own results."""
    from tapeloom_plugins.backends.numba import selection
    from tapeloom_plugins.formulas.replacing import Replacement

    used = []
    tune = selection.tune
    monkeypatch.setattr(selection, "tune", lambda *a, **k: used.append(tune(*a, **k)) or used[-1])

    def named(value):
        return value if isinstance(value, dict) else {"": value}

    def check(model, inputs, training=True, all_kernels=True):
        results = []
        for tuned in (True, False):
            with guarded_arenas(monkeypatch):
                tape = model.tape(tuned=tuned, training=training, noise=0)
                outputs = tape.forward(inputs)
                seeds = {
                    name: normal(*value.shape, seed=5) for name, value in named(outputs).items()
                }
                gradients = tape.backward(seeds.get("", seeds))
                results.append({**named(outputs), **gradients.parameters, **gradients.inputs})
        layers = [site.node.layer for site in used[-1] if not site.node.layer.is_view(site)]
        trained = [site.node.layer for site in used[-1] if site.wanted and all_kernels]
        assert all(isinstance(layer, Replacement) for layer in trained if layer in layers)
        spoiled = any(np.isnan(results[1][name]).any() for name in named(outputs))
        for name, expected in results[1].items():
            if name in named(outputs) or not spoiled:
                scale = np.abs(np.nan_to_num(expected)).max()
                np.testing.assert_allclose(
                    results[0][name], expected, atol=2e-4 * scale + 2e-5, err_msg=name
                )
        if not training:
            with guarded_arenas(monkeypatch):
                for name, value in named(model.predict(inputs)).items():
                    np.testing.assert_allclose(value, results[0][name], rtol=1e-5, atol=1e-5)
        return layers

    return check
