"""`tl.scan`: a step is called once, on tensors, and becomes the body of a node."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Names, Node, conditions, sizes, spec_of
from tapeloom.internal import enclose
from tapeloom_plugins.formulas.contracts import can_be_traced
from tapeloom_plugins.formulas.recording import global_draws
from tapeloom_plugins.layers.control.body import Body
from tapeloom_plugins.layers.control.mistakes import call_step, mistake
from tapeloom_plugins.layers.control.scan import Scan
from tapeloom_plugins.layers.tensor_maths.nodes import Wired, ancestors

_KINDS = "biufc"  # A start of one kind can become any later one.
_DRAWING = {"random", "normal", "standard_normal", "uniform", "integers", "binomial", "choice"}
_LEAKED = "is a tensor from inside a scan's step. To use it outside, return it as an output."


@attrs.frozen
class _Placeholder(tl.Layer):
    """What a step is called on: a value at any time. It remembers the sizes of its inputs."""

    spec: object

    stochastic = True

    def __repr__(self) -> str:
        return "the arguments of a step"

    def output(self, *inputs: tl.Spec) -> tl.Spec:
        assert isinstance(self.spec, tl.Spec)
        with conditions.comparing_formulas():
            if inputs[0].shape[0] != self.spec.shape[0]:
                raise tl.UsageError(_LEAKED)
        return self.spec

    def prepare(self, call: tl.Call) -> NoReturn:
        raise tl.UsageError(_LEAKED)


class _Leaf(NamedTuple):
    """A tensor in a tuple or dict of them, and its path there."""

    name: str
    tensor: Wired


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    start: object,
    sequences: object,
    lengths: Wired | None,
    resets: Wired | None,
    reverse: bool,
    name: str | None,
) -> tuple[Any, Any]:
    """Wire a recurrence. `tapeloom.scan` describes the arguments."""
    inputs = [tensor for _, tensor in _leaves(sequences, "sequences", constants=False)]
    if not inputs or any(x.ndim < 2 for x in inputs):
        raise tl.UsageError(
            "scan expects one or more sequences of shape (batch, time, ...), but got "
            f"{[x.shape for x in inputs]}. Give one series a batch axis, as in ('batch', 'time')."
        )
    rows, drawn = _Rows(inputs[0]), global_draws()
    while True:
        starts = list(_leaves(start, "state"))
        states = [rows.placeholder(x, int(rows.has_batch(x))) for _, x in starts]
        entries = [rows.placeholder(x, 2) for x in inputs]
        given = _like(start, iter(states)), _like(sequences, iter(entries))
        new_state, output = call_step(step, *given, entries[-1])
        if (wider := _widened(step, start, new_state, "state")) is start:
            break
        start = wider  # A start such as 0 has turned out to stand for a float.
    following = [
        rows.fitted(step, old, new)
        for old, new in zip(states, _leaves(_arranged(new_state, start), "state"), strict=True)
    ]
    outputs = [rows.spread(step, leaf) for leaf in _leaves(output, "output")]
    names = getattr(getattr(step, "__code__", None), "co_names", ())
    if global_draws() != drawn or _DRAWING.intersection(names):  # Only then is a second call due.
        given = _like(start, iter(states)), _like(sequences, iter(entries))
        both = (new_state, output), call_step(step, *given, entries[-1])
        ends = ([x for _, x in _leaves(pair, "result")] for pair in both)
        _refuse_frozen_draws(step, *(enclose([*states, *entries], each).nodes for each in ends))
    nodes, moving, outside, results = enclose([*states, *entries], [*following, *outputs])
    for node in nodes:
        _check(step, node, outside)
    values = {k: x for k, x in outside.items() if not isinstance(x, tl.Parameter)}
    weights = {k: x for k, x in outside.items() if isinstance(x, tl.Parameter)}
    supply, others = Names({"has begun"}), [*(x for _, x in starts), *values.values()]
    layer = Scan(
        Body.of([*moving, *values, *weights], nodes, results),
        tuple(supply.fresh(path.removeprefix("state.")) for path, _ in starts),
        len(inputs),
        tuple(map(rows.has_batch, others)),
        tuple((role, x.shape) for role, x in weights.items()),
        reverse,
    )
    made = layer(inputs[0], lengths, resets, *inputs[1:], *others, name=name, parameters=weights)
    tensors = made if isinstance(made, tuple) else (made,)
    return _like(start, iter(tensors[len(outputs) :])), _like(output, iter(tensors))


class _Rows:
    """The batch axis of a scan's first sequence, as other tensors have it or lack it."""

    def __init__(self, sequence: Wired) -> None:
        self._sequence, self.batch = sequence, spec_of(sequence).shape[0]

    def has_batch(self, x: Wired) -> bool:
        with conditions.comparing_formulas():
            first = spec_of(x).shape[:1]
            is_like = first == (self.batch,) or bool(sizes.free_axes(first) and self._is_free)
        return is_like and any(isinstance(source, tl.Input) for source in ancestors([x]))

    @property
    def _is_free(self) -> bool:
        return isinstance(self.batch, sizes.Size)

    def placeholder(self, x: Wired, dropped: int) -> tl.Tensor:
        spec = spec_of(x)
        return _Placeholder(spec.with_shape(self.batch, *spec.shape[dropped:]))(self._sequence, x)

    def spread(self, step: object, leaf: _Leaf) -> Wired:
        """Give a value that is the same for every row the batch axis."""
        if self.has_batch(x := leaf.tensor):
            return x
        with conditions.comparing_formulas():
            if self._is_free and self.batch in spec_of(x).shape:
                raise mistake(
                    step,
                    f"must return {leaf.name} with the batch first, but gives {x.shape}. Stack "
                    "along axis 1, and swap the last two axes with .mT.",
                )
        rows, ones = tl.layers.Shape(0, 1)(self._sequence), np.ones(x.ndim, np.int64)
        return tl.layers.Expand()(x, tl.layers.Concatenate(0)(rows, tl.layers.Constant(ones)()))

    def fitted(self, step: object, old: tl.Tensor, new: _Leaf) -> Wired:
        """Return a next state with the shape and dtype of the one before."""
        x = self.spread(step, new)
        with conditions.comparing_formulas():
            if x.ndim == 1 < old.ndim and not self.has_batch(new.tensor):
                x = np.zeros_like(old) + new.tensor
            is_other = sizes.differ(spec_of(x).shape, spec_of(old).shape)
        if is_other:
            raise mistake(
                step,
                f"must keep the shape of {new.name}, but gets {old.shape} and returns {x.shape}. "
                "A number starts a state of shape (batch,), and np.zeros(3) one of (batch, 3). "
                "Sequences of shape (batch, time, 1) give entries of shape (batch, 1). For each "
                "row's W·h, write h @ W.T.",
            )
        return x if x.dtype == old.dtype else x.astype(old.dtype or float)


def _refuse_frozen_draws(step: object, first: Sequence[Node], second: Sequence[Node]) -> None:
    """Refuse a step whose constants differ from one call to the next."""
    constants = [
        [node.layer for node in nodes if isinstance(node.layer, tl.layers.Constant)]
        for nodes in (first, second)
    ]
    if constants[0] != constants[1]:
        raise mistake(
            step,
            "draws random numbers while it is wired, which would be the same at every step. "
            "tl.layers.Noise()(x) draws anew at each step, in the shape of x.",
        )


def _check(step: object, node: Node, outside: Mapping[str, Wired]) -> None:
    sources = [(use, outside.get(use.name)) for use in node.parameters.values()]
    if any(isinstance(x, tl.Parameter) and x.statistic for _, x in sources):
        reason = "keeps statistics of the batch. Use LayerNorm, or call it outside the step"
    elif any(use.gradient_scale != 1 for use, _ in sources):
        reason = "scales a parameter's gradient. Use a parameter group's learning rate instead"
    elif not can_be_traced(node.layer):
        reason = "has a backward pass of its own. Leave that out, or call it outside the step"
    else:
        return
    raise mistake(step, f"cannot call {node}, which {reason}.")


def _is_complex(x: object) -> bool:
    if isinstance(x, complex | np.ndarray | np.generic):
        return np.iscomplexobj(x)
    return isinstance(getattr(x, "imag", None), Wired) and not isinstance(x, Wired)


def _parts(tree: object) -> dict[object, object] | None:
    """Return the items of a dict, a tuple or a list, or None for anything else."""
    if isinstance(tree, Mapping):
        return dict(tree)
    is_array = isinstance(tree, list) and all(isinstance(x, int | float) for x in tree)
    return dict(enumerate(tree)) if isinstance(tree, tuple | list) and not is_array else None


def _rebuilt(tree: Any, parts: Sequence[object]) -> object:
    if isinstance(tree, Mapping):
        return dict(zip(tree, parts, strict=True))
    return getattr(type(tree), "_make", type(tree))(parts)


def _leaves(tree: Any, path: str, *, constants: bool = True) -> Iterator[_Leaf]:
    parts = {"real": tree.real, "imag": tree.imag} if _is_complex(tree) else _parts(tree)
    if parts is not None:
        for key, part in parts.items():
            yield from _leaves(part, f"{path}.{key}", constants=constants)
    elif isinstance(tree, Wired):
        yield _Leaf(path, tree)
    elif tree is not None:
        if not constants or np.asarray(tree).dtype.kind not in _KINDS:
            raise tl.UsageError(
                f"scan expects a tensor, or a tuple or dict of them, as {path}, but got "
                f"{type(tree).__name__}. Wire it from a tl.Input. The model gets the data later."
            )
        yield _Leaf(path, tl.layers.Constant(tree)())


def _like(tree: object, tensors: Iterator[tl.Tensor]) -> Any:
    """Undo `_leaves`."""
    if _is_complex(tree):
        return next(tensors) + 1j * next(tensors)
    if (parts := _parts(tree)) is not None:
        return _rebuilt(tree, [_like(part, tensors) for part in parts.values()])
    return None if tree is None else next(tensors)


def _kind(x: object) -> int:
    if isinstance(x, Wired):
        return _KINDS.index(spec_of(x).dtype.kind)
    return _KINDS.index("c" if _is_complex(x) else np.asarray(x).dtype.kind)


def _widened(step: object, start: Any, new: Any, path: str) -> object:
    """Return the start with each part of a kind that holds the next state: itself, if it is so."""
    old_parts, new_parts = _parts(start), _parts(new)
    shown = [list(parts) if parts is not None else "one tensor" for parts in (old_parts, new_parts)]
    if {*shown[0]} != {*shown[1]} or (start is None) != (new is None):
        raise mistake(step, f"must return {path} as it gets it, {shown[0]}, but gives {shown[1]}.")
    if old_parts is not None and new_parts is not None:
        parts = [_widened(step, x, new_parts[k], f"{path}.{k}") for k, x in old_parts.items()]
        is_same = all(a is b for a, b in zip(parts, old_parts.values(), strict=True))
        return start if is_same else _rebuilt(start, parts)
    if start is None or _kind(new) <= _kind(start):
        return start
    start = start if isinstance(start, Wired) else np.asarray(start)
    return start + 0j if _is_complex(new) else start.astype(getattr(new, "dtype", None) or float)


def _arranged(new: Any, start: object) -> object:
    """Return the next state with the start's order of keys, and complex where that is."""
    if (parts := _parts(start)) is not None:
        return _rebuilt(start, [_arranged(new[key], part) for key, part in parts.items()])
    return new + 0j if _is_complex(start) and not _is_complex(new) else new
