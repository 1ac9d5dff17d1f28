"""Values that the nntrainer project recorded with Keras."""

import json

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain

ROLES = {
    "dense": {"w": "weight", "b": "bias"},
    "embedding": {"w": "weight"},
    **dict.fromkeys(
        ["rnn", "lstm", "gru"],
        {"w_ih": "weight_ih", "w_hh": "weight_hh", "b": "bias_ih"}
        | {"b_ih": "bias_ih", "b_hh": "bias_hh"},
    ),
}


@attrs.frozen
class Softmax(tl.Layer):
    def forward(self, call):
        call.output[...] = np.exp(call.input) / np.exp(call.input).sum(axis=-1, keepdims=True)

    def backward(self, call):
        product = call.output * call.output_gradient
        call.input_gradient[...] = product - call.output * product.sum(axis=-1, keepdims=True)


def cases(shared_data, keep):
    folder = shared_data / "layer-goldens"
    chosen = [
        case for case in json.loads((folder / "index.json").read_text())["cases"] if keep(case)
    ]
    return [(case, dict(np.load(folder / case["file"]))) for case in chosen]


def build(description):
    kind, settings = description["layer"], description["settings"]
    if settings.get("function") == "softmax":
        return Softmax()
    return getattr(tl.layers, kind.upper() if kind in ("rnn", "lstm", "gru") else kind.title())(
        **settings
    )


def converted(kind, array):
    """Keras keeps weights as (in, out), and a GRU's gates as z, r, n."""
    if kind == "gru":
        update, reset, candidate = np.split(array, 3, axis=-1)
        array = np.concatenate([reset, update, candidate], axis=-1)
    return array if kind == "embedding" else array.T


def model_for(descriptions, arrays, prefix, backend):
    """Return the model, and each weight's name there, its name in the file and its layer's kind."""
    inputs = arrays["input"]
    model = chain(
        inputs.shape, *map(build, descriptions), input_dtype=inputs.dtype, backend=backend
    )
    model.parameters.flat[...] = 0
    weights = [
        (f"l{index}.{ROLES[layer['layer']][weight]}", prefix.format(index) + weight, layer["layer"])
        for index, layer in enumerate(descriptions)
        for weight in layer["weights"]
    ]
    for ours, theirs, kind in weights:
        model.parameters[ours] = converted(kind, arrays[theirs])
    return model, weights


def check(found, expected, name):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "count"), [("dense", 3), ("embedding", 1), ("rnn", 3), ("lstm", 5), ("gru", 10)]
)
def test_single_layers(kind, count, shared_data, backend):
    found = cases(shared_data, lambda case: case.get("layer") == kind)
    assert len(found) == count
    for case, arrays in found:
        model, weights = model_for([case], arrays, "", backend)
        tape = model.tape()
        check(model.predict(arrays["input"]), arrays["output"], case["name"])
        check(tape.forward(arrays["input"]), arrays["output"], case["name"])
        gradients = tape.backward(arrays["grad_output"])
        if kind != "embedding":
            check(gradients.inputs["x"], arrays["grad_input"], case["name"])
        for ours, theirs, _ in weights:
            expected = converted(kind, arrays[f"grad_{theirs}"])
            check(gradients.parameters[ours], expected, f"{case['name']} {ours}")


def test_training_runs(shared_data, backend):
    found = cases(
        shared_data, lambda case: case["kind"] == "training" and "_bn_" not in case["name"]
    )
    assert len(found) == 5
    for case, arrays in found:
        model, weights = model_for(case["layers"], arrays, "l{}_", backend)
        trainer = tl.Trainer(
            model,
            case["loss"].removeprefix("softmax_"),
            tl.optimizers.SGD(case["optimizer"]["learning_rate"]),
            plan=tl.Plan(train_only=[ours for ours, _, _ in weights]),  # Keras has one bias.
        )
        for step in range(case["steps"]):
            check(model.predict(arrays["input"]), arrays["output"][step], case["name"])
            check(
                trainer.step(arrays["input"], arrays["label"]), arrays["loss"][step], case["name"]
            )
            for ours, theirs, kind in weights:
                expected = converted(kind, arrays[f"after_{theirs}"][step])
                check(model.parameters[ours], expected, f"{case['name']} {ours}")
