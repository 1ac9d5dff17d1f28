"""Comparing one layer with PyTorch, or with recorded values."""

import json

import numpy as np

from support import chain, normal

_ROLES = {"w": "weight", "b": "bias", "gamma": "weight", "beta": "bias"}


def assert_matches_torch(torch, layer, shape, reference, x=None, **options):
    """`reference(x, **parameters)` must give the layer's output and, by autograd, its gradients."""
    model = chain(("batch", *shape[1:]), layer, dtype="float64", **options)
    for seed, array in enumerate(model.parameters.values()):
        array[...] = np.abs(normal(*array.shape, seed=seed)) + 0.1
    x = normal(*shape, seed=9, dtype="float64") if x is None else x
    tape = model.tape()
    output = tape.forward(x)
    error = normal(*output.shape, seed=8, dtype="float64")
    gradients = tape.backward(error)

    source = torch.tensor(x, requires_grad=True)
    tensors = {
        name: torch.tensor(array, requires_grad=name in gradients.parameters)
        for name, array in model.parameters.items()
    }
    expected = reference(source, **{name[3:]: tensor for name, tensor in tensors.items()})
    expected.backward(torch.tensor(error))
    close = {"rtol": 1e-9, "atol": 1e-9, "strict": True}
    np.testing.assert_allclose(output, expected.detach().numpy(), **close)
    np.testing.assert_allclose(gradients.inputs["x"], source.grad.numpy(), **close)
    for name, gradient in gradients.parameters.items():
        np.testing.assert_allclose(gradient, tensors[name].grad.numpy(), err_msg=name, **close)


def golden_cases(shared_data, prefix):
    """Return (case, arrays) for each recorded case whose name starts with `prefix`."""
    folder = shared_data / "layer-goldens"
    cases = json.loads((folder / "index.json").read_text())["cases"]
    return [(c, dict(np.load(folder / c["file"]))) for c in cases if c["name"].startswith(prefix)]


def golden_name(position, weight):
    return f"l{position}.{_ROLES.get(weight, weight)}"


def assert_close_to_golden(found, expected, label=""):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5, err_msg=label)


def assert_matches_golden(layer, case, arrays, backend, training=True):
    """Check a recorded layer's output and gradients, and return its model."""
    model = chain(("batch", *arrays["input"].shape[1:]), layer, backend=backend)
    for weight in case["weights"]:
        model.parameters[golden_name(0, weight)] = arrays[weight]
    tape = model.tape(training=training)
    assert_close_to_golden(tape.forward(arrays["input"]), arrays["output"], case["name"])
    gradients = tape.backward(arrays["grad_output"])
    found = {"input": gradients.inputs["x"]} | {
        weight: gradients.parameters[golden_name(0, weight)]
        for weight in case["weights"]
        if weight in _ROLES
    }
    for name, gradient in found.items():
        if f"grad_{name}" in arrays:
            assert_close_to_golden(gradient, arrays[f"grad_{name}"], f"{case['name']} {name}")
    return model
