"""Finding each value's dtype, rank and free axes, by applying the shape rules at trial sizes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Node, infer
from tapeloom_plugins.formats.onnx.exporting.bodies import WRITE_BACK, bodies_of, specs_inside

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

_Role: TypeAlias = Literal["usual", "long", "check", "vast"]
_UNRELATED = (11, 14, 19, 24, 29, 38, 43)  # Odd and even, for code that halves an axis.
_LONGEST = 2053  # Past the usual lengths of windows and tables, yet a square mask is still small.
_VAST = 100_003


@attrs.frozen(eq=False)
class Trial:
    """A node at one size of the free axes, for tracing.

    Attributes:
        site: The node and its specs.
        role: Rules for sizes are found from `usual` and `long` trials, and tried on a `check`.
            A `vast` one shows that nothing changes further on. It is too large to run.
    """

    site: tl.Site
    role: _Role


@attrs.frozen
class Sizes:
    """What is known of each value, by name.

    `specs` has its dtype and shape at one trial size. `shapes` marks the axes that can vary.
    """

    specs: _Specs
    shapes: dict[str, Axes]
    _spread: Callable[[], list[tuple[_Role, _Specs]]]
    _others: Callable[[], Iterator[_Specs]]

    def inside(self, value: str) -> "Sizes":
        """Return the sizes at a trial at which the body that has this value can run."""
        for specs in itertools.chain([self.specs], self._others()):
            if value in specs:
                unknown = {name: (None,) * spec.ndim for name, spec in specs.items()}
                return attrs.evolve(self, specs=specs, shapes=unknown | self.shapes)
        raise tl.UsageError(
            "has a branch or step that fits none of the sizes that were tried, or whose shapes "
            f"follow the step's number. {WRITE_BACK}"
        )

    def trials(self, node: Node, dtype: Any, *, stateful: bool) -> list[Trial]:
        """Return a node at many different sizes, or at its one size if it has no free axis."""
        names = [name for name in node.inputs if name]
        is_free = any(not isinstance(size, int) for name in names for size in self.shapes[name])
        spread = self._spread() if is_free or node.layer.value_inputs else []
        trials: dict[Any, Trial] = {}
        spread = [(role, specs) for role, specs in spread if node.outputs[0] in specs]
        for role, specs in spread or [("usual", self.specs)]:
            inputs = tuple(specs[name] if name else None for name in node.inputs)
            outputs = tuple(specs[name] for name in node.outputs)
            state = node.layer.state(*inputs) if stateful else {}
            site = tl.Site(
                node,
                inputs,
                outputs,
                {k: tl.Spec(p.shape, dtype) for k, p in node.layer.parameters(*inputs).items()},
                {k: tl.Spec(shape, dtype) for k, shape in state.items()},
            )
            values = [specs[name].value for name in names if specs[name].value is not None]
            key = inputs, outputs, *(np.asarray(value).tobytes() for value in values)
            trials.setdefault(key, Trial(site, role))
        return list(trials.values())


def _spread_out(free: list[Any], usual: int) -> Iterator[tuple[_Role, dict[Any, int]]]:
    """Vary the axes together and alone, since a graph may tie some, or need multiples."""
    count, base = len(_UNRELATED), dict.fromkeys(free, usual)
    for turn in range(count):
        sizes = {axis: _UNRELATED[(turn + 1) * (at + 2) % count] for at, axis in enumerate(free)}
        yield "usual", sizes | dict.fromkeys(free[:1], _UNRELATED[turn])
    groups = [*([axis] for axis in free), free]
    for group in groups:
        for size in (6, 7, usual, 2 * usual, 3 * usual):
            yield "usual", base | dict.fromkeys(group, size)
    for group in groups:
        for size in (1, 2, 3, 4, 5, 27, 5 * usual):
            yield "check", base | dict.fromkeys(group, size)
    for axis in free:
        for size, others in ((_LONG, 7), (_LONG + 55, 10), (_LONGEST, 6), (_LONGEST - 5, usual)):
            yield "long", dict.fromkeys(free, others) | {axis: size}


def _written_sizes(graph: Graph) -> list[int]:
    """Return the graph's small integers. An imported file may work at only one size of an axis."""
    written: list[int] = []
    for layer in (node.layer for node in graph.nodes):
        if isinstance(layer, tl.layers.Reshape) and isinstance(layer.shape, tuple):
            written += layer.shape
        elif isinstance(layer, tl.layers.Constant) and layer.value.dtype.kind == "i":
            written += layer.value.ravel().tolist() if layer.value.size < 8 else []
    return sorted({size for size in written if 0 < size <= _LONGEST})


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
    nesting = [node for node in graph.nodes if bodies_of(node)]

    def attempt(sizes: Mapping[Any, int], guess: Callable[[int], Any]) -> _Specs:
        inputs = {}
        for source in graph.inputs:
            shape = tuple(a if isinstance(a, int) else sizes[a] for a in axes[source.name])
            spec = tl.Spec(shape, source.dtype or dtype)
            if source.name in deciding:
                value = np.asarray(guess(spec.size), spec.dtype).reshape(shape)
                spec = attrs.evolve(spec, value=value)
            inputs[source.name] = spec
        specs = infer(graph, inputs, dtype)[1]
        return specs | specs_inside(nesting, specs, dtype)

    def others() -> Iterator[_Specs]:
        """Yield further trials, for a branch that the first does not fit."""
        batches = {
            axes[s.name][at]
            for s, at in zip(graph.inputs, graph.batch_axes(), strict=True)
            if at is not None
        }
        for other in (*_SIZES, 128, 256, 512):
            with contextlib.suppress(tl.UsageError):
                yield attempt(dict.fromkeys(free, other) | dict.fromkeys(batches, size), guess)

    errors = []
    candidates = dict.fromkeys([*_SIZES, *_written_sizes(graph)])
    for size, guess in itertools.product(candidates, _GUESSES if deciding else _GUESSES[:1]):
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

    for varied in [*([axis] for axis in free), free]:
        for other in (2 * size, 1, _LONG)[: 3 if len(varied) == 1 else 2]:
            with contextlib.suppress(tl.UsageError):
                sizes = base | dict.fromkeys(varied, other)
                trials.append((sizes, attempt(sizes, guess)))

    @functools.cache
    def is_settled(chosen: tuple[int, ...]) -> bool:
        return not deciding and all(
            len({trials[at][0][axis] for at in chosen}) > 1 for axis in free
        )

    def describe(name: str, position: int) -> int | str | None:
        chosen = tuple(at for at, (_, specs) in enumerate(trials) if name in specs)
        if not is_settled(chosen):
            return None
        found = [(trials[at][0], trials[at][1][name]) for at in chosen]
        alike = [(sizes, spec) for sizes, spec in found if spec.ndim == first[name].ndim]
        if len({spec.shape[position] for _, spec in alike}) == 1:
            return int(first[name].shape[position])
        named = (axis for axis in free if isinstance(axis, str))
        return next(
            (a for a in named if all(spec.shape[position] == s[a] for s, spec in alike)), None
        )

    @functools.cache
    def spread() -> list[tuple[_Role, _Specs]]:
        if deciding:
            raise tl.UsageError(
                f"cannot be traced, as its shapes may follow the values of {sorted(deciding)}. "
                "Make those constants, or give it an exporter through tapeloom_onnx_exporters."
            )
        found = []
        for role, sizes in _spread_out(free, size):
            with contextlib.suppress(tl.UsageError):
                found.append((role, attempt(sizes, guess)))
        # What is computed in advance from shapes, such as a square mask, might not fit in memory.
        folded = [
            spec.size for _, specs in found for spec in specs.values() if spec.value is not None
        ]
        for axis in free if max(folded, default=0) < _LONGEST else ():
            with contextlib.suppress(tl.UsageError):
                found.append(("vast", attempt(dict.fromkeys(free, size) | {axis: _VAST}, guess)))
        return found

    first = trials[0][1]
    shapes = {k: tuple(describe(k, at) for at in range(spec.ndim)) for k, spec in first.items()}
    return Sizes(
        first, shapes | {source.name: source.shape for source in graph.inputs}, spread, others
    )
