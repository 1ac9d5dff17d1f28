"""Element-wise operators that layers match."""

import contextlib
import functools
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results, UnknownValueError
from tapeloom_plugins.formats.onnx.importing.reading import element_type

_RENAMED = {
    "Sub": "Subtract",
    "Mul": "Multiply",
    "Div": "Divide",
    "Neg": "Negate",
    "Max": "Maximum",
    "Min": "Minimum",
    "Sum": "Add",
    "Mean": "Add",
}
ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "Elu": ("ELU", {"alpha": 1.0}),
    "HardSigmoid": ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("HardSwish", {}),
    "LeakyRelu": ("LeakyReLU", {"alpha": 0.01}),
    "Relu": ("ReLU", {}),
    "Sigmoid": ("Sigmoid", {}),
    "Softplus": ("Softplus", {}),
    "Tanh": ("Tanh", {}),
}
"""Our name for each, and ONNX's attributes with their defaults, in the order of our settings."""


def _layer(operator: Operator) -> Any:
    return getattr(tl.layers, _RENAMED.get(operator.type, operator.type))


def one_layer(operator: Operator) -> Results:
    """An operator without attributes that a layer matches exactly."""
    return operator.add(_layer(operator)(), *operator.inputs)


def chained(operator: Operator) -> str:
    """An operator that combines any number of inputs."""
    return functools.reduce(
        lambda a, b: operator.add(_layer(operator)(), a, b), map(str, operator.inputs)
    )


def activation(operator: Operator) -> Results:
    """An operator that is one of the activations."""
    function: tl.Activation
    with contextlib.suppress(UnknownValueError):
        if operator.type == "Relu" and operator.dtype(0).kind != "f":
            return operator.add(tl.layers.Maximum(), *operator.inputs, operator.dtype(0).type(0))
    if operator.type == "Gelu":
        function = gelu(operator)
    else:
        name, defaults = ACTIVATIONS[operator.type]
        settings = [operator.attribute(*pair) for pair in defaults.items()]
        function = getattr(tl.activations, name)(*settings)
    return operator.add(tl.layers.Activation(function), *operator.inputs)


def gelu(operator: Operator) -> tl.Activation:
    """Return the form of GELU that an operator asks for."""
    if (form := operator.attribute("approximate", "none")) not in ("none", "tanh"):
        operator.refuse(f"approximate={form!r}")
    return tl.activations.GELU(form == "tanh")


def cast(operator: Operator) -> Results:
    """Cast and CastLike."""
    for name in ("saturate", "round_mode"):  # They only concern 8-bit floats, which are refused.
        operator.attribute(name)
    dtype = element_type(operator.attribute("to")) if operator.type == "Cast" else operator.dtype(1)
    return operator.add(tl.layers.Cast(operator.type_name(dtype)), operator.input(0))


def clip(operator: Operator) -> Results:
    """Clip, whose limits are attributes before opset 11 and inputs from then on."""
    x, limits = operator.input(0), [operator.attribute("min"), operator.attribute("max")]
    given = {at: operator.constant(at) for at in (1, 2) if operator.input(at)}
    known = {at: a.item() for at, a in given.items() if a is not None and a.dtype.kind == "f"}
    limits = [known.get(at, limit) for at, limit in enumerate(limits, 1)]
    if len(known) == len(given) and limits != [None, None]:
        return operator.add(tl.layers.Clip(*limits), x)
    for position, layer in enumerate((tl.layers.Maximum(), tl.layers.Minimum()), 1):
        if operator.input(position):
            x = operator.add(layer, x, operator.input(position))
    return [x]


def dropout(operator: Operator) -> Results:
    """Dropout. From opset 12 it drops nothing, even in training, unless `training_mode` is set."""
    operator.attribute("seed")  # The run's own seed decides what is dropped.
    x, rate, mode = operator.input(0), operator.attribute("ratio", 0.5), operator.constant(2)
    if operator.input(2) and mode is None:
        operator.refuse("a training_mode that is only known at run time")
    if bool(mode) or (operator.opset < 12 and 1 not in operator.used):
        if (given := operator.constant(1)) is not None:
            rate = given.item()
        elif operator.input(1):
            operator.refuse("a ratio that is only known at run time")
        return operator.add(tl.layers.Dropout(rate), x)
    kept = np.ones((), bool if operator.opset >= 10 else operator.dtype(0))
    mask = operator.add(tl.layers.Expand(), kept, operator.add(tl.layers.Shape(), x))
    return operator.add(tl.layers.Identity(), x), mask


def modulo(operator: Operator) -> Results:
    """Mod."""
    return operator.add(tl.layers.Remainder(bool(operator.attribute("fmod", 0))), *operator.inputs)


def power(operator: Operator) -> Results:
    """Pow, whose result has the type of the base."""
    result = operator.add(tl.layers.Power(), *operator.inputs)
    if operator.opset < 12 or operator.dtype(0) == operator.dtype(1):
        return result
    return operator.add(tl.layers.Cast(operator.type_name(operator.dtype(0))), result)
