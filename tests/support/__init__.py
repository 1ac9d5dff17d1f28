"""Helpers that many test modules share."""

import subprocess
import sys

import numpy as np

import tapeloom as tl
from tapeloom.extend import registry

BACKENDS = [
    entry.name
    for entry in registry.entries("backends", third_party=False)
    if entry.load().priority is not None and entry.load().installed()
]
PROGRAM = [sys.executable, "-c", "from tapeloom_plugins.command_line.program import main; main()"]


def run_command(*arguments, check=True, **options):
    """Run `tapeloom` in a new process. Whatever happens, it must not show a traceback."""
    command = [*PROGRAM, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, result.stderr
    return result


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def chain(shape, *layers, input_dtype=None, **options):
    """Return a model of one input, `x`, and layers in a row, named `l0`, `l1` and so on."""
    value = x = tl.Input("x", shape, input_dtype)
    for index, layer in enumerate(layers):
        value = layer(value, name=f"l{index}")
    return tl.Model(x, value, **options)


def _named(model, outputs):
    return outputs if isinstance(outputs, dict) else {next(iter(model.graph.outputs)): outputs}


def assert_gradients_match_differences(model, inputs, probes=6):
    """Compare a float64 model's gradients with central differences along random directions."""
    if not isinstance(inputs, dict):
        inputs = {model.graph.inputs[0].name: inputs}
    random, tape = np.random.default_rng(1), model.tape(noise=0)
    outputs = _named(model, tape.forward(inputs))
    seeds = {k: random.standard_normal(v.shape) for k, v in outputs.items() if v.dtype.kind == "f"}
    gradients = tape.backward(seeds)

    def value():
        outputs = _named(model, model.tape(noise=0).forward(inputs))
        return sum((outputs[name] * seed).sum() for name, seed in seeds.items())

    for arrays, found in ((model.parameters, gradients.parameters), (inputs, gradients.inputs)):
        for name, gradient in found.items():
            array, original = arrays[name], arrays[name].copy()
            for _ in range(min(probes, array.size)):
                direction = random.standard_normal(array.shape)
                array[...] = original + 1e-6 * direction
                above = value()
                array[...] = original - 1e-6 * direction
                slope = (above - value()) / 2e-6
                array[...] = original
                np.testing.assert_allclose(
                    (gradient * direction).sum(), slope, rtol=1e-5, atol=1e-6, err_msg=name
                )
