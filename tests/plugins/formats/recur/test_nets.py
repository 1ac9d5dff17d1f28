"""Made-up nets of every version: their arithmetic, gradients, training and export."""

import json

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.recur import make_net, run_net, write_net
from tapeloom.extend import registry

CASES = [
    *({"version": version} for version in range(11)),
    *({"version": version, "bias": 0} for version in (0, 6)),
    *({"version": version, "bottom": 5} for version in (4, 9, 10)),
    {"version": 5, "bias": 0, "bottom": 2},
    *({"version": 7, "units": 21, "clockwork_cycles": cycles} for cycles in (1, 2, 4)),
    *({"activation": activation} for activation in (2, 3, 4, 5)),
]


def sequences(net, length=11):
    """A quiet row, and louder ones that set off the soft clips."""
    width = net.get("bottom_layer.input_size", net["net.input_size"])
    return (normal(4, length, width) + 0.5) * np.float32([1, 30, 200, 1000])[:, None, None]


def assert_computes(model, net):
    for inputs, outputs in zip(sequences(net), model.predict(sequences(net)), strict=True):
        expected = run_net(net, inputs)
        np.testing.assert_allclose(outputs, expected, 0, 1e-5 * max(1, abs(expected).max()))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_net_computes_what_its_version_did_with_exact_gradients(case, tmp_path):
    net = make_net(**case)
    model = tl.load(write_net(tmp_path / "a.net", net), backend="numpy")
    assert_computes(model, net)
    inputs = sequences(net, 5).astype("float64")
    assert_gradients_match_differences(model.clone(dtype="float64"), inputs, probes=2)


def test_the_hidden_clip_has_exact_gradients():
    cell = tl.layers.RecurCell(5, input_limit=0.1, hidden_limit=0.02, spare_units=1)
    model = chain(("batch", "time", 3), cell, dtype="float64", backend="numpy")
    assert_gradients_match_differences(model, normal(3, 6, 3, dtype="float64") + 1)


def test_each_version_has_one_migrator():
    steps = [entry.load() for entry in registry.entries("migrators", third_party=False)]
    assert sorted(step.version for step in steps if step.subject == "recur") == list(range(10))


def test_a_net_is_known_by_its_content(tmp_path):
    assert tl.load(write_net(tmp_path / "backup", make_net())).metadata["recur"]["version"] == 10


def test_an_update_is_recurs_weighted_momentum_from_the_stored_state(tmp_path):
    net = make_net(5, bottom=4)
    net["bptt.ih_momentum"] = np.zeros_like(net["net.ih_weights"])
    net["bptt.ho_momentum"] = momentum = normal(*net["net.ho_weights"].shape) / 100
    trainer = tl.load_trainer(write_net(tmp_path / "a.net", net))
    rates = {name: group.lr for name, group in trainer.groups.items()}
    assert rates == {"default": 2**-7, "head": 2**-8, "bottom": 2**-9}

    inputs, targets = normal(1, 1, 4), normal(1, 1, 2, seed=1)
    expected, momentum = net["net.ho_weights"][0, :2].copy(), momentum[0, :2]
    for _ in range(3):
        change = 2**-8 * (targets - trainer.model.predict(inputs))[0, 0]
        expected += change + 0.5 * momentum
        momentum = 0.75 * (momentum + change)
        trainer.step(inputs, targets)
        np.testing.assert_allclose(trainer.model.parameters["head.bias"], expected, atol=1e-6)


def test_training_on_uses_the_stored_depth_and_adds_to_the_generation(tmp_path):
    trainer = tl.load_trainer(write_net(tmp_path / "a.net", make_net(metadata=b"mine \xff\0")))
    source = tl.tasks.recur_streams(trainer.model, normal(40, 3), normal(40, 2))
    assert source.identity()["depth"] == 5
    trainer.groups["default"].lr = 2**-9
    trainer.fit(source, max_steps=9)
    tl.save(trainer, tmp_path / "b.net")
    model = tl.load(tmp_path / "b.net")
    expected = {"generation": 86, "learn_rate": 2**-9, "ho_scale": 2, "metadata": b"mine \xff"}
    assert expected.items() <= model.metadata["recur"].items()
    np.testing.assert_array_equal(model.parameters.flat, trainer.model.parameters.flat)


def test_a_multi_class_net_trains_only_the_block_of_its_class(tmp_path):
    settings = {"alphabet": "ab ", "classnames": ["x", "y"], "utf8": True, "learning_method": 4}
    net = make_net(outputs=6, metadata=json.dumps(settings).encode() + b"\0")
    trainer = tl.load_trainer(write_net(tmp_path / "a.net", net))
    text = tl.tasks.TextModel(trainer.model)
    batch = [array[None] for array in text.examples("ab abba", class_name="y")]
    expected = text.score("ab abba", class_name="y").bits_per_char * np.log(2)
    before, gradient = trainer.model.parameters["head.bias"].copy(), trainer.gradients(*batch)[1]
    assert trainer.step(*batch) == pytest.approx(expected, rel=1e-5)
    gradient = gradient["head.bias"]
    assert not gradient[:3].any() and gradient[3:].all()
    change = -(2**-8) * gradient / np.sqrt(200 + gradient**2)
    np.testing.assert_allclose(trainer.model.parameters["head.bias"], before + change, atol=1e-7)


def test_the_lines_form_gives_recurs_folding(tmp_path):
    lines = (
        b"alphabet %25%20a+%e9\ncollapse_chars 1\nutf8 0\ncollapse_space 1\ncase_insensitive 1\n\0"
    )
    net = make_net(inputs=5, outputs=5, metadata=lines)
    model = tl.tasks.TextModel.load(write_net(tmp_path / "a.net", net))
    assert model.encode(" A1\r\n+Z\udce9").tolist() == [2, 0, 1, 3, 1, 4]


@pytest.mark.parametrize(
    "metadata", [b"", b"[1]", b'{"alphabet": 3}', b'{"alphabet": "abcd"}', b"[" * 9999], ids=len
)
def test_other_metadata_is_kept_and_makes_no_text_model(metadata, tmp_path):
    model = tl.load(write_net(tmp_path / "a.net", make_net(metadata=metadata + b"\0")))
    assert model.metadata["recur"]["metadata"] == metadata.decode()
    with pytest.raises(tl.UsageError, match="stores no alphabet"):
        tl.tasks.TextModel(model)


@pytest.mark.parametrize("bias", [True, False])
def test_a_plain_rnn_exports(bias, tmp_path):
    layers = tl.layers.Dense(5, "relu"), tl.layers.RNN(7, "rectified_sqrt", bias=bias)
    model = chain(("batch", "time", 3), *layers, tl.layers.Dense(2, bias=bias), backend="numpy")
    tl.save(tl.Trainer(model, "mse", tl.optimizers.SGD(0.125, 0.5)), tmp_path / "a.net")
    trainer, inputs = tl.load_trainer(tmp_path / "a.net", backend="numpy"), normal(2, 9, 3)
    np.testing.assert_allclose(trainer.model.predict(inputs), model.predict(inputs), atol=1e-6)
    assert trainer.optimizer == tl.optimizers.SGD(0.125, 0.5)


def test_an_old_net_exports_only_if_nothing_changes_or_on_request(tmp_path):
    tl.save(tl.load(write_net(tmp_path / "8.net", make_net(8))), tmp_path / "out.net")
    assert_computes(tl.load(tmp_path / "out.net"), make_net(8))
    old, inputs = tl.load(write_net(tmp_path / "3.net", make_net(3, bias=0))), normal(2, 9, 3)
    with pytest.raises(tl.UsageError, match="bias, penalty, input_limit"):
        tl.save(old, tmp_path / "out.net")
    tl.save(old, tmp_path / "out.net", approximate=True)
    np.testing.assert_allclose(
        tl.load(tmp_path / "out.net").predict(inputs), old.predict(inputs), atol=1e-6
    )


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        (lambda kinds: [kinds.LSTM(4), kinds.Dense(2)], "LSTM"),
        (lambda kinds: [kinds.RNN(4), kinds.Dense(2)], "Tanh"),
        (lambda kinds: [kinds.RNN(4, "relu")], "in a row"),
        (lambda kinds: [kinds.RNN(4, "relu", reverse=True), kinds.Dense(2)], "forward"),
        (lambda kinds: [kinds.RNN(4, "relu"), kinds.Dense(2, "tanh")], "has an activation"),
        (lambda kinds: [kinds.Dense(4), kinds.RNN(4, "relu"), kinds.Dense(2)], "bottom layer"),
        (lambda kinds: [kinds.RecurClockwork(4), kinds.Dense(2)], "no clockwork"),
    ],
)
def test_what_recur_cannot_express_is_refused_and_costs_no_file(layers, reason, tmp_path):
    (tmp_path / "a.net").write_bytes(b"precious")
    with pytest.raises(tl.UsageError, match=reason):
        tl.save(chain(("batch", "time", 3), *layers(tl.layers)), tmp_path / "a.net")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"precious"]
