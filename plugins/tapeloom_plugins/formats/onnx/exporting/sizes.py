"""Finding each value's dtype, rank and free axes, by applying the shape rules at trial sizes."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, infer

Axes: TypeAlias = tuple[int | str | None, ...]
_Specs: TypeAlias = dict[str, tl.Spec]

_SIZES = (32, 64, 224, 3, 2, 1, 1024)
_LONG = 521  # Moves even an axis that strides have shrunk.
# For an input whose value decides a shape. Any value that the rules accept gives the ranks.
_GUESSES: list[Callable[[int], Any]] = [
    np.ones,
    np.arange,
    np.zeros,
    lambda count: [-1, *[1] * count][:count],
]


@attrs.frozen
class Sizes:
    """What is known of each value, by name.

    `specs` has its dtype and shape at one trial size. `shapes` marks the axes that can vary.
    """

    specs: _Specs
    shapes: dict[str, Axes]


def find_sizes(graph: Graph, dtype: Any) -> Sizes:
    """Return the dtype and rank of every value, and which of its axes vary with the inputs."""
    axes = {
        source.name: [
            axis if axis is not None else (source.name, position)
            for position, axis in enumerate(source.shape)
        ]
        for source in graph.inputs
    }
    free = list(
        dict.fromkeys(a for shape in axes.values() for a in shape if not isinstance(a, int))
    )
    deciding = graph.deciding_values() & axes.keys()

    def attempt(sizes: Mapping[Any, int], guess: Callable[[int], Any]) -> _Specs:
        inputs = {}
        for source in graph.inputs:
            shape = tuple(a if isinstance(a, int) else sizes[a] for a in axes[source.name])
            spec = tl.Spec(shape, source.dtype or dtype)
            if source.name in deciding:
                value = np.asarray(guess(spec.size), spec.dtype).reshape(shape)
                spec = attrs.evolve(spec, value=value)
            inputs[source.name] = spec
        return infer(graph, inputs, dtype)[1]

    errors = []
    for size, guess in itertools.product(_SIZES, _GUESSES if deciding else _GUESSES[:1]):
        base = dict.fromkeys(free, size)
        try:
            trials = [(base, attempt(base, guess))]
            break
        except tl.UsageError as error:
            errors.append(error)
    else:
        raise tl.UsageError(
            f"Cannot export: at the trial sizes, {errors[0]} "
            "Fix the inputs' sizes with tapeloom.tasks.set_input_shapes."
        )

    settled = not deciding
    for varied in [*([axis] for axis in free), free]:
        for other in (2 * size, 1, _LONG)[: 3 if len(varied) == 1 else 2]:
            with contextlib.suppress(tl.UsageError):
                sizes = base | dict.fromkeys(varied, other)
                trials.append((sizes, attempt(sizes, guess)))
    settled = settled and all(len({sizes[axis] for sizes, _ in trials}) > 1 for axis in free)

    def describe(name: str, position: int) -> int | str | None:
        if not settled:
            return None
        alike = [(s, specs[name]) for s, specs in trials if specs[name].ndim == first[name].ndim]
        if len({spec.shape[position] for _, spec in alike}) == 1:
            return int(first[name].shape[position])
        named = (axis for axis in free if isinstance(axis, str))
        return next(
            (a for a in named if all(spec.shape[position] == s[a] for s, spec in alike)), None
        )

    first = trials[0][1]
    shapes = {k: tuple(describe(k, at) for at in range(spec.ndim)) for k, spec in first.items()}
    return Sizes(first, shapes | {source.name: source.shape for source in graph.inputs})
