"""Examples: the components and inputs that the checks run on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Component


@attrs.frozen
class Values:
    """An input drawn uniformly from `low` up to, but not including, `high`.

    Attributes:
        shape: Sizes and names of free axes. Free axes other than `"batch"` have 4 or more items.
        dtype: By default the model's floating-point type. Use `"int64"` for ids.
    """

    shape: tuple[int | str, ...]
    low: float
    high: float
    dtype: str | None = None


@attrs.frozen(init=False, eq=False)
class Example:
    """A component with settings, and inputs that suit it.

    Args:
        component: An instance. For a callback or a source, which has state, a function that is
            given an empty folder and returns a new one.
        inputs: For a layer, loss or metric, one for each input: a shape such as `("batch", 4)`
            for Gaussian floats, `Values`, an array for a constant, or None to omit it.
            For a serializer, a `Model` that it can write, or else a function that is given an
            empty folder and returns a path that it can read.
    """

    component: Any
    inputs: tuple[Any, ...]

    def __init__(self, component: Any, *inputs: Any) -> None:
        if isinstance(component, type) or not (
            isinstance(component, Component) or callable(component)
        ):
            raise tl.UsageError(
                f"An Example takes a component with its settings, such as Dense(3), or a function "
                f"that returns a new callback or source, but got {component!r}."
            )
        self.__attrs_init__(component, inputs)

    def __str__(self) -> str:
        if not isinstance(self.component, Component):
            return ""
        changed = [
            f"{field.alias}={value!r:.40}"
            for field in attrs.fields(type(self.component))
            if field.init and not _is_default(value := getattr(self.component, field.name), field)
        ]
        shapes = [
            str(getattr(given, "shape", given)).replace("'", "")
            for given in self.inputs
            if isinstance(given, tuple | Values | np.ndarray)
        ]
        return f"({', '.join(changed)})" + (f" on {', '.join(shapes)}" if shapes else "")


def _is_default(value: Any, field: Any) -> bool:
    if isinstance(value, Component) and isinstance(field.default, str):  # Given by name.
        return type(value).__name__.lower() == field.default.replace("_", "").lower()
    return repr(value) == repr(field.default)


def fresh(example: Example, folder: Path) -> Any:
    """Return a copy of the example's component that has never been used."""
    component = example.component
    return attrs.evolve(component) if isinstance(component, Component) else component(folder)


def draw(given: Any, sizes: Mapping[str, int], random: np.random.Generator) -> tl.Array:
    """Return an array for a shape or `Values`."""
    axes = given.shape if isinstance(given, Values) else given
    shape = tuple(axis if isinstance(axis, int) else sizes[axis] for axis in axes)
    if not isinstance(given, Values):
        return random.standard_normal(shape)
    if given.dtype is None:
        return random.uniform(given.low, given.high, shape)
    return random.integers(int(given.low), int(given.high), shape).astype(given.dtype)
