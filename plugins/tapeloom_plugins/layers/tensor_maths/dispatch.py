"""Finding the wiring for a NumPy function by its name, and refusing what needs values."""

import inspect
import weakref
from typing import Any

import tapeloom as tl
from tapeloom.extend import suggest
from tapeloom_plugins.layers.tensor_maths import (  # noqa: F401  (They fill FUNCTIONS.)
    arithmetic,
    arranging,
    exponentials,
    indexing,
    products,
    reducing,
)
from tapeloom_plugins.layers.tensor_maths.operands import FUNCTIONS, NoValuesError, implements

# Results that `if` would be asked about for their value. Of any other tensor, `if` asks whether
# it was given, as in `if lengths:`.
_conditions: weakref.WeakSet[tl.Tensor] = weakref.WeakSet()


def wire(name: str, /, *arguments: Any, **options: Any) -> Any:
    """Add the nodes that compute NumPy's function `name`, and return its result."""
    if name not in FUNCTIONS:
        raise NoValuesError(
            f"NumPy's {name} does not work on tensors. {suggest(name, FUNCTIONS)} "
            "Write it with functions that do, or as a layer of your own."
        )
    if options.pop("out", None) is not None:
        raise tl.UsageError(
            f"{name} cannot write a tensor into an array. Write `a = a + x`, not `a += x` or out=."
        )
    function = FUNCTIONS[name]
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        accepted = ", ".join(inspect.signature(function).parameters)
        raise tl.UsageError(f"On tensors, {name} takes only ({accepted}): {error}.") from None
    result = function(*arguments, **options)
    is_new = isinstance(result, tl.Tensor) and all(result is not given for given in arguments)
    if is_new and (result.dtype == "bool" or not result.ndim):
        _conditions.add(result)
    return result


@implements("bool")
def _truth(x: Any) -> bool:
    if x in _conditions:
        raise NoValuesError(
            "A tensor has no value while a model is wired, so `if`, `and`, `or`, `not`, max() and "
            "min() cannot ask about it. Use np.where(condition, a, b), the operators &, | and ~, "
            "or np.maximum and np.minimum. To ask whether it was given, write `is not None`."
        )
    return True


@implements("asarray")
def _refuse_conversion(x: Any, dtype: Any = None, copy: Any = None) -> None:
    raise NoValuesError(
        f"{x!r} has no values while a model is wired, so it cannot become an array. Join tensors "
        "with np.stack, index an array by a tensor with tl.layers.Constant(array)()[tensor], "
        "or build a Model and call predict."
    )
