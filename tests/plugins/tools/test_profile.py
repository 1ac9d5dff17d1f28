"""`Model.profile` and `tapeloom profile`: the rows, the reasons, and that nothing changes."""

import json

import attrs
import numpy as np
import pytest
from click.testing import CliRunner

import tapeloom as tl
from tapeloom_plugins.tools.file_commands.profile import profile


@attrs.frozen
class Sorted(tl.Layer):
    differentiable = False

    def forward(self, call):
        call.output[...] = np.sort(call.input)


def model_with(**options):
    x = tl.Input("x", ("batch", "time", 3))
    hidden = tl.layers.GRU(32)(Sorted()(x, name="sorted"), name="gru")
    hidden = tl.layers.Softmax(axis=1)(tl.layers.Identity()(hidden, name="view"), name="norm")
    return tl.Model(x, tl.layers.LogSoftmax()(hidden, name="softmax"), **options)


def test_each_working_node_is_timed_and_nothing_changes(backend):
    model = model_with(backend=backend)
    before = model.parameters.flat.copy()
    found = model.profile(np.ones((4, 5, 3), "float32"), training=True)
    rows = {row.name: row for row in found.rows}
    assert rows.keys() == {"sorted", "gru", "norm", "softmax", "loss of softmax", "optimizer"}
    assert all(row.forward > 0 for row in found.rows if row.name != "optimizer")
    assert rows["gru"].backward > 0 == rows["sorted"].backward
    totals = [row.forward + row.backward for row in found.rows]
    assert totals == sorted(totals, reverse=True)
    assert "gru" in repr(found)
    assert "<table>" in found._repr_html_()
    np.testing.assert_array_equal(model.parameters.flat, before)


def test_a_step_is_timed_with_the_given_loss_and_optimizer(backend):
    x = tl.Input("x", ("batch", 3))
    model = tl.Model(x, tl.layers.Dense(4)(x), backend=backend)
    found = model.profile(np.ones((2, 3)), np.array([0, 3]), loss="cross_entropy", optimizer="sgd")
    assert {row.layer for row in found.rows if row.backward} == {"Dense", "CrossEntropy", "SGD"}
    assert found.shapes == {"x": (2, 3)}


def test_it_says_why_a_node_has_no_kernel():
    pytest.importorskip("numba")

    def reasons(**options):
        rows = model_with(**options).profile(np.ones((4, 5, 3), "float32")).rows
        return {row.name: row.without_kernel for row in rows}

    single = reasons(backend="numba")
    assert single["gru"] == ""
    assert "these settings" in single["norm"]
    assert "no kernel" in single["softmax"]
    assert reasons(backend="numba", dtype="float64")["gru"] == ""
    assert "numpy backend" in reasons(backend="numpy")["gru"]


def test_the_command_profiles_a_file_at_given_sizes(tmp_path):
    ids, lengths = tl.Input("ids", ("batch", "time"), "int64"), tl.Input("n", ("batch",), "int64")
    outputs = tl.layers.LSTM(4)(tl.layers.Embedding(5, 3)(ids), lengths=lengths, name="lstm")
    tl.save(tl.Model([ids, lengths], outputs), tmp_path / "model.tape")

    def run(*flags):
        return CliRunner().invoke(profile, [str(tmp_path / "model.tape"), *flags])

    report = json.loads(run("--size", "time=7", "--training", "--json").stdout)
    assert report["shapes"] == {"ids": [32, 7], "n": [32]}
    assert "lstm" in [row["name"] for row in report["rows"]]
    assert "lstm" in run().stdout
    assert "Did you mean" in str(run("--size", "tim=7").exception)
    assert "such as batch=8" in run("--size", "time").stderr


def test_the_command_sets_unnamed_axes_and_single_integers(tmp_path):
    x, width = tl.Input("x", ("batch", None)), tl.Input("width", (1,), "int64")
    y = tl.layers.Conv1d(2, 40)(x[:, None], name="conv")
    tl.save(tl.Model([x, width], [y, width + 1], backend="numpy"), tmp_path / "model.tape")

    def run(*flags):
        return CliRunner().invoke(profile, [str(tmp_path / "model.tape"), "--json", *flags])

    assert "--size batch=32 --size x.1=32 --size width=3." in str(run("--size=width=3").exception)
    assert json.loads(run("--size", "x.1=50").stdout)["shapes"]["x"] == [32, 50]
