"""What a release stored or chose by name still goes by that name."""

from importlib import metadata

import numpy as np
import pytest
from release import cases
from release.cases import assert_as_recorded, recorded

import tapeloom as tl
from support import BACKENDS
from tapeloom.extend import infer, registry


def test_default_node_names_and_first_weights(release):
    assert_as_recorded(cases.first_weights(), recorded(release, "first_weights"))


def test_metric_labels(release):
    assert cases.metric_labels() == recorded(release, "metric_labels")


def test_entry_point_names(release):
    points = metadata.distribution("tapeloom").entry_points.select(group="tapeloom")
    assert len(recorded(release, "plugins")) >= 35
    assert set(recorded(release, "plugins")) <= points.names


def test_formats_claim_a_file_in_the_same_order(release):
    released = recorded(release, "serializers")
    names = [entry.name for entry in registry.entries("serializers", third_party=False)]
    assert [name for name in names if name in released] == released


def test_an_installed_script_finds_its_function():
    from tapeloom_plugins.command_line.program import main

    assert callable(main)


@pytest.mark.skipif("numba" not in BACKENDS, reason="numba is not installed")
@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (tl.layers.Dense(4), [(2, 3)]),
        (tl.layers.Activation("tanh"), [(2, 3)]),
        (tl.layers.Embedding(5, 4), ["ids"]),
        (tl.layers.Conv(4, 3), [(2, 3, 8, 8)]),
        (tl.layers.Conv1d(4, 3), [(2, 3, 64)]),
        (tl.layers.Conv2d(4, 3), [(2, 3, 8, 8)]),
        (tl.layers.MaxPool(2), [(2, 3, 8, 8)]),
        (tl.layers.MaxPool1d(2), [(2, 3, 8)]),
        (tl.layers.MaxPool2d(2), [(2, 3, 8, 8)]),
        (tl.layers.BatchNorm(), [(2, 3, 8, 8)]),
        (tl.losses.CrossEntropy(), [(2, 3), "ids"]),
        (tl.layers.RNN(4), [(2, 5, 3)]),
        (tl.layers.LSTM(4), [(2, 5, 3)]),
        (tl.layers.GRU(4), [(2, 5, 3)]),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, tl.Layer) else "",
)
def test_a_layer_runs_on_a_kernel(layer, shapes):
    inputs = [
        tl.Input(f"x{index}", (2,), "int64") if shape == "ids" else tl.Input(f"x{index}", shape)
        for index, shape in enumerate(shapes)
    ]
    model = tl.Model(inputs, layer(*inputs), backend="numba", threads=1)
    specs = {x.name: tl.Spec(x.shape, np.dtype(x.dtype or "float32")) for x in inputs}
    sites, _ = infer(model.graph, specs, model.dtype, training=True)
    (tuned,) = model.backend.tune(sites, list(model.graph.outputs.values()))
    assert type(tuned.node.layer) is not type(layer)
