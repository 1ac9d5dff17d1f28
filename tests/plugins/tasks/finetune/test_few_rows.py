"""A few rows must not make a model forget, and the figures must be those of the result."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.finetuning import labelled_images

L = tl.layers
CENTRES = normal(10, 24, seed=9)


def clusters(count, seed, shift=0.0):
    labels = np.arange(count) % 10
    return 4 * (CENTRES[labels] + 1.3 * normal(count, 24, seed=seed) + shift * CENTRES[0]), labels


def accuracy(model, inputs, labels):
    return 100 * np.mean(model.predict(inputs).argmax(1) == labels)


def trained(body, units, loss, data):
    x = tl.Input("x", ("batch", 24))
    model = tl.Model(x, L.Dense(units, "softmax" if units > 1 else None)(body(x)), backend="numpy")
    tl.Trainer(model, loss).fit(data, max_epochs=6)
    return model


def dense(x):
    return L.Dense(128, "relu")(L.Dense(128, "relu")(x))


@pytest.fixture(scope="module", params=[dense, lambda x: dense(L.Dropout(0.1)(L.BatchNorm()(x)))])
def classifier(request):
    return trained(request.param, 10, "cross_entropy", clusters(1000, 0))


def few(classes):
    inputs, labels = clusters(40, 3, shift=0.6)
    return inputs[np.isin(labels, classes)], labels[np.isin(labels, classes)]


def test_twelve_rows_of_three_classes_cost_little(classifier):
    old, new = clusters(2000, 1), clusters(2000, 2, shift=0.6)
    changes = {True: [], False: []}
    for classes in ([1, 2, 3], [4, 5, 6], [7, 8, 9]):
        for anchor, found in changes.items():
            result = tl.tasks.finetune(classifier, few(classes), "cross_entropy", anchor=anchor)
            assert result.anchored == anchor
            assert result.after["loss"] < result.before["loss"]
            found.append(
                [accuracy(result.model, *s) - accuracy(classifier, *s) for s in (old, new)]
            )
    assert np.min(changes[True], axis=0)[0] > -3 > np.min(changes[False], axis=0)[0]
    assert np.mean(changes[True], axis=0)[1] >= 0


def test_a_regression_moves_by_a_tenth_of_its_deviation():
    inputs, weights = normal(1000, 24), normal(24, 1, seed=1)
    model, local = trained(dense, 1, "mse", (inputs, inputs @ weights)), inputs[:12]
    tuned = tl.tasks.finetune(model, (local, local @ weights + 5), "mse").model
    change = np.sqrt(np.mean((tuned.predict(local) - model.predict(local)) ** 2))
    assert change / model.predict(local).std() == pytest.approx(0.1 / (1 - 12 / 200), rel=0.05)
    errors = [np.mean((m.predict(inputs) - inputs @ weights) ** 2) for m in (model, tuned)]
    assert errors[1] - errors[0] < 0.03 * (inputs @ weights).var()


def test_many_rows_train_as_a_plain_trainer_does(classifier):
    data, plain = clusters(200, 3, shift=0.6), classifier.clone()
    result = tl.tasks.finetune(classifier, data, "cross_entropy", max_epochs=2)
    tl.Trainer(plain, "cross_entropy").fit(data, max_epochs=2)
    np.testing.assert_array_equal(result.model.parameters.flat, plain.parameters.flat)


def test_a_new_head_has_nothing_to_forget(classifier):
    inputs, labels = few([0, 1, 2])
    model = tl.tasks.replace_head(classifier, 3)
    assert not tl.tasks.finetune(model, (inputs, labels), "cross_entropy").anchored


@pytest.mark.parametrize("anchor", [True, False])
def test_a_run_resumes_as_it_began(classifier, tmp_path, anchor):
    def run(**options):
        return tl.tasks.finetune(classifier, few([1, 2]), "cross_entropy", batch_size=3, **options)

    run(anchor=anchor, checkpoints=tmp_path, max_steps=4)
    resumed, unbroken = run(checkpoints=tmp_path, max_steps=9), run(anchor=anchor, max_steps=9)
    np.testing.assert_array_equal(resumed.model.parameters.flat, unbroken.model.parameters.flat)


def test_rows_of_different_lengths_are_anchored_as_padded_ones_are():
    x = tl.Input("x", ("batch", "time", 3))
    model = tl.Model(x, L.Dense(2)(L.GRU(4)(x)), backend="numpy")
    model.parameters.flat[...] *= 2  # So that it does not count as untrained.
    inputs, targets, lengths = normal(4, 6, 3), normal(4, 6, 2, seed=1), np.array([6, 2, 4, 2])
    ragged = [[row[:n] for row, n in zip(a, lengths, strict=True)] for a in (inputs, targets)]
    padded = tl.Batch(inputs, targets, mask=np.arange(6) < lengths[:, None])
    first, second = (tl.tasks.finetune(model, data, "mse", lr=0.05) for data in (ragged, padded))
    assert first.anchored
    np.testing.assert_allclose(first.model.parameters.flat, second.model.parameters.flat, atol=1e-4)


def test_figures_from_the_training_rows_say_so(original):
    data = labelled_images(6)
    plain = tl.tasks.finetune(original, data, "cross_entropy", max_steps=1)
    validated = tl.tasks.finetune(
        original, data, "cross_entropy", max_steps=1, validation=labelled_images(6, 1)
    )
    assert ["training rows" in str(result) for result in (plain, validated)] == [True, False]


@pytest.mark.filterwarnings("ignore:This file is quantized")
@pytest.mark.parametrize("kind", ["int8", "float16"])
def test_the_figure_after_is_that_of_the_rounded_file(tmp_path, kind):
    from support.onnx_files import onnx, write_model

    source, out, x = tmp_path / "in.onnx", tmp_path / "out.onnx", normal(256, 16)
    widening = "DequantizeLinear(w, s)" if kind == "int8" else "Cast <to = 1> (w)"
    text = f"(float[N, 16] x) => (float[N, 4] y) {{ v = {widening}  y = MatMul(x, v) }}"
    write_model(source, text, w=(30 * normal(16, 4, seed=1)).astype(kind), s=np.float32(0.1))

    def outputs(path):
        w, scale = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
        return x @ w * (scale if kind == "int8" else 1)

    y = outputs(source) + x @ (0.02 * normal(16, 4, seed=2))
    result = tl.tasks.finetune(source, (x, y), "mse", out=out)
    written = np.mean((outputs(out) - y) ** 2)
    assert result.after["loss"] == pytest.approx(written, rel=1e-3)
    assert written <= 1.01 * result.before["loss"]  # A new grid would have added its own error.


def test_an_unknown_option_is_named(classifier):
    with pytest.raises(tl.UsageError, match=r"no option 'clipnorm'\. Did you mean 'clip_norm'"):
        tl.tasks.prepare_finetuning(classifier, "mse", clipnorm=1)
