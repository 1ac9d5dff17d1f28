import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from tapeloom.extend import Node

L = tl.layers
X, LABELS = normal(6, 3), np.arange(6) % 2


def binary_loss(chances):
    return -np.log(np.where(LABELS, chances.ravel(), 1 - chances.ravel())).mean()


def class_loss(chances):
    return -np.log(chances.reshape(6, -1)[np.arange(6), LABELS]).mean()


@pytest.mark.parametrize(
    ("layers", "loss", "formula"),
    [
        ([L.Dense(1, "sigmoid")], "binary_cross_entropy", binary_loss),
        ([L.Dense(1), L.Activation("sigmoid")], "binary_cross_entropy", binary_loss),
        ([L.Dense(1, tl.activations.HardSigmoid())], "binary_cross_entropy", binary_loss),
        ([L.Dense(4, "sigmoid"), L.ReduceMean(1)], "binary_cross_entropy", binary_loss),
        ([L.Dense(4), L.Softmax(), L.Activation("identity")], "cross_entropy", class_loss),
        ([L.Dense(4), L.Unsqueeze(2), L.Softmax(1), L.Flatten()], "cross_entropy", class_loss),
    ],
)
def test_probabilities_are_not_squashed_again(layers, loss, formula):
    model = chain(("batch", 3), *layers, backend="numpy")
    result = tl.tasks.finetune(model, (X, LABELS), loss, lr=0.05)
    assert result.before["loss"] == pytest.approx(formula(model.predict(X)), rel=1e-5)
    assert result.after["loss"] == pytest.approx(formula(result.model.predict(X)), rel=1e-5)
    assert result.after["loss"] < result.before["loss"]


def test_a_saturated_output_still_learns():
    model = chain(("batch", 3), L.Dense(1, "sigmoid"), backend="numpy")
    model.parameters["l0.bias"] = 200
    trainer = tl.tasks.prepare_finetuning(model, "binary_cross_entropy")
    assert trainer.gradients(X, LABELS)[1]["l0.bias"] == pytest.approx(0.5)


def test_targets_go_by_output_and_a_result_can_be_tuned_again():
    x = tl.Input("x", ("batch", 3))
    outputs = {"kind": L.Softmax()(L.Dense(2)(x)), "size": L.Dense(3)(x)}
    model, data = tl.Model(x, outputs, backend="numpy"), (X, {"kind": LABELS, "size": X})
    for _ in range(2):
        found = model.predict(X)
        result = tl.tasks.finetune(model, data, {"kind": "cross_entropy", "size": "mse"})
        expected = class_loss(found["kind"]) + np.mean((found["size"] - X) ** 2)
        assert result.before["loss"] == pytest.approx(expected, rel=1e-5)
        model = result.model
    targets = np.eye(2)[LABELS]
    result = tl.tasks.finetune(model, (X, {"kind": targets}), "mse")
    expected = np.mean((model.predict(X)["kind"] - targets) ** 2)
    assert result.before["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("backend", ["numpy", None])
@pytest.mark.parametrize(
    ("squashing", "units", "loss", "metrics"),
    [
        ("softmax", 3, "cross_entropy", ["accuracy", "perplexity", tl.metrics.TopKAccuracy(2)]),
        ("sigmoid", 1, "binary_cross_entropy", ["accuracy", "binary_accuracy"]),
    ],
)
def test_a_squashed_head_trains_as_its_logits_do(squashing, units, loss, metrics, backend):
    plain, squashed = (
        chain(("batch", 3), L.Dense(units, each), backend=backend) for each in (None, squashing)
    )
    expected, found = (
        tl.Trainer(model, loss, metrics=metrics).fit((X, LABELS), max_epochs=3)[-1]
        for model in (plain, squashed)
    )
    assert found == pytest.approx(expected, rel=1e-5)
    odds = np.exp(plain.predict(X))
    total = odds.sum(1, keepdims=True) + (squashing == "sigmoid")
    np.testing.assert_allclose(squashed.predict(X), odds / total, rtol=1e-5)


def test_each_metric_reads_what_it_takes_whatever_the_loss():
    model = chain(("batch", 3), L.Dense(1, "sigmoid"), backend="numpy")
    chances, metrics = model.predict(X)[:, 0], ["mae", "binary_accuracy"]
    for loss in ("mse", "binary_cross_entropy"):
        found = tl.Trainer(model, loss, metrics=metrics).evaluate((X, LABELS))
        assert found["mae"] == pytest.approx(abs(chances - LABELS).mean())
        assert found["binary_accuracy"] == pytest.approx(((chances > 0.5) == LABELS).mean())


def test_moved_probabilities_keep_their_gradient_when_saturated():
    x = tl.Input("x", ("batch", 3))
    heads = [L.Dense(2, "sigmoid")(x, name=name) for name in "ab"]
    model = tl.Model(x, np.concatenate(heads, 1)[:, 2], backend="numpy")
    model.parameters["b.bias"] = 200
    gradients = tl.Trainer(model, "binary_cross_entropy").gradients(X, LABELS)[1]
    np.testing.assert_allclose(gradients["b.bias"], [0.5, 0])


def test_a_softmax_head_carries_state_and_obeys_a_plan():
    layers = L.GRU(4), L.Dense(2), L.Activation("softmax")
    model = chain(("batch", "time", 3), *layers, backend="numpy")
    streams = tl.sources.Streams(X, LABELS, streams=1, interval=2)
    loss = tl.Trainer(model, "cross_entropy").evaluate(streams)["loss"]
    assert loss == pytest.approx(class_loss(model.predict(X[None])), rel=1e-5)
    with pytest.raises(tl.UsageError, match="nothing to train"):
        tl.Trainer(model, "cross_entropy", plan=tl.Plan(stop_gradient="l2"))


def test_a_softmax_head_streams_and_is_written_to_files(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = chain(("batch", "time", 3), L.GRU(4), L.Dense(2, "softmax"), backend="numpy")
    inputs, labels, trainer = X[None], LABELS[None], tl.Trainer(model, "cross_entropy", "sgd")
    tl.save(model, tmp_path / "a.tape")
    tl.save(model, tmp_path / "a.onnx")
    tl.save(trainer, tmp_path / "b.onnx", graph="train_step")
    (exported,) = runtime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": inputs})
    for found in exported, tl.load(tmp_path / "a.tape").stream().feed(inputs):
        np.testing.assert_allclose(found, model.predict(inputs), atol=1e-6)
    feed = {"x": inputs, "target": labels}
    (loss,) = runtime.InferenceSession(tmp_path / "b.onnx").run(["loss"], feed)
    assert loss == pytest.approx(class_loss(exported), rel=1e-5)


def test_ctc_takes_and_decodes_a_softmax():
    models = [
        chain(("batch", "time", 3), L.Dense(4, f), backend="numpy") for f in (None, "softmax")
    ]
    ctc, frames = tl.losses.CTC(), 3 * X[None]
    plain, squashed = (tl.Trainer(m, ctc).gradients(frames, [[1, 2]])[0] for m in models)
    assert squashed == pytest.approx(plain)
    plain, squashed = (ctc.decode(model.predict(frames), beam=8) for model in models)
    assert squashed == plain


def test_a_run_with_its_loss_on_a_branch_for_logits_is_migrated(tmp_path):
    model = chain(("batch", 3), L.Dense(2), L.Softmax(), backend="numpy")
    branch = Node("l1.logits", L.Activation("identity"), ("l0",), ("l1.logits",))
    graph = attrs.evolve(model.graph, nodes=(*model.graph.nodes, branch))
    old = tl.Trainer(tl.Model.from_graph(graph, backend="numpy"), {"l1.logits": "cross_entropy"})
    old.fit((X, {"l1.logits": LABELS}), max_epochs=1, checkpoints=tmp_path)
    new = tl.Trainer(model, "cross_entropy")
    found = new.fit((X, {"l1": LABELS}), max_epochs=2, checkpoints=tmp_path)
    expected = old.fit((X, {"l1.logits": LABELS}), max_epochs=2)
    assert found.column("loss") == expected.column("loss")


@pytest.mark.parametrize(
    ("combine", "is_chance"),
    [
        (lambda p, q: sum([p, q]) / 2, True),
        (lambda p, q: 0.3 * p + q * 0.7, True),
        (lambda p, q: 1 - p, True),
        (lambda p, q: np.where(p > 0.5, p, np.maximum(p, q)), True),
        (lambda p, q: L.MaxPool1d(2)(np.stack([p, q], 2))[:, 0], True),
        (lambda p, q: np.exp(L.LogSoftmax()(np.concatenate([p, q], 1)))[:, :1], True),
        (lambda p, q: p + q, False),
        (lambda p, q: 2 * p - q, False),
        (lambda p, q: 2 / p, False),
    ],
)
def test_what_is_made_of_probabilities_may_be_one_too(combine, is_chance):
    x = tl.Input("x", ("batch", 3))
    model = tl.Model(x, combine(*(L.Dense(1, "sigmoid")(x) for _ in range(2))), backend="numpy")
    chances = model.predict(X) if is_chance else 1 / (1 + np.exp(-model.predict(X)))
    found = tl.Trainer(model, "binary_cross_entropy").step(X, LABELS)
    assert found == pytest.approx(binary_loss(chances), rel=1e-4)
