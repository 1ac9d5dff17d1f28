"""The table for graphs: the built-in layers that compute each primitive."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

import tapeloom as tl
from tapeloom.extend import Node, origin_of, sizes, spec_of
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.calls import applied
from tapeloom_plugins.formulas.expressions import FLOAT, Expression, constant, in_order, leaf
from tapeloom_plugins.formulas.tracer import Tracer, as_dtype, expression_of

Wired: TypeAlias = tl.Input | tl.Parameter | tl.Tensor

_LAYERS = {
    **{name: name.title() for name in ("add", "subtract", "multiply", "divide", "power", "sqrt")},
    **{name: name.title() for name in ("remainder", "maximum", "minimum", "floor", "ceil", "erf")},
    **{name: name.title() for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "where")},
    **{name: name.title() for name in ("equal", "less", "greater")},
    **{f"logical_{name}": name.title() for name in ("and", "or", "not")},
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
    "negative": "Negate",
    "absolute": "Abs",
    "matmul": "MatMul",
}
_REDUCTIONS = {name: f"Reduce{name.title()}" for name in ("sum", "prod", "mean", "max", "min")}
_SEEN_THROUGH = (
    "Constant Add Subtract Multiply Divide Negate Exp Activation Softmax ReduceSum ReduceMean "
    "Identity Reshape Squeeze Unsqueeze Transpose Slice Gather"
)
"""The layers in which `stable` may find the exponentials behind a quotient or a logarithm."""


def ancestors(tensors: Iterable[Wired]) -> Iterator[Wired]:
    """Yield tensors and all that they are computed from, the nearest first."""
    found = list(dict.fromkeys(tensors))
    seen: set[Wired | None] = {None, *found}
    for x in found:
        yield x
        for source in origin_of(x)[1] if isinstance(x, tl.Tensor) else ():
            if source is not None and source not in seen:
                seen.add(source)
                found.append(source)


class Wiring:
    """The expressions that stand for a function's tensors, and the tensors for its result.

    Args:
        operands: The tensors that the function was given.
        depth: How many nodes back an expression shows how its tensor was made.
    """

    def __init__(self, operands: Sequence[Wired], depth: int) -> None:
        self._operands, self._depth = operands, depth
        self._tensors: dict[Expression, Wired] = {}
        self._expressions: dict[Wired, Expression] = {}

    def __contains__(self, x: Expression) -> bool:
        return x in self._tensors

    def expression(self, x: Wired, depth: int | None = None) -> Expression:
        """Return the expression for a tensor."""
        if x not in self._expressions:
            own = x
            if isinstance(x, tl.Input) and x.dtype and x.dtype.startswith("float"):
                own = tl.layers.Cast("float64" if x.dtype == "float64" else "float")(x)
            found = self._expressions[x] = self._made(own, self._depth if depth is None else depth)
            self._tensors.setdefault(found, own)
        return self._expressions[x]

    def _made(self, x: Wired, depth: int) -> Expression:
        spec = spec_of(x)
        if spec.value is not None and not spec.ndim and spec.dtype == "int64":
            return operations.of_size(spec.value.item())  # It can serve as a size.
        layer, inputs = origin_of(x) if isinstance(x, tl.Tensor) else (None, ())
        counts = type(layer) is tl.layers.Range and spec.is_free and spec.dtype == "int64"
        if counts and [spec_of(each).value for each in inputs[::2]] == [0, 1]:
            return operations.arange(*spec.shape)  # As an index, it shows that rows stay apart.
        # Windows are always seen through, so that a slice with a step can thin them out.
        seen = ["Windows", *(_SEEN_THROUGH.split() if depth > 0 else ())]
        if layer and any(type(layer) is getattr(tl.layers, name) for name in seen):
            given = [each if each is None else self.expression(each, depth - 1) for each in inputs]
            specs = tuple(each if each is None else spec_of(each) for each in inputs)
            with contextlib.suppress(TypeError, ValueError):  # It needs values, or fixed sizes.
                found = applied(tl.Site(Node("", layer, (), ()), specs, (spec,)), given)
                if found.shape == spec.shape:
                    return found
        return leaf(id(x), spec.shape, as_dtype(spec.dtype))

    def tensor(self, x: Expression) -> Wired:
        """Return the tensor for an expression, after adding the nodes that it needs."""
        for node in in_order([x], self._tensors):  # The others may merge with what reads them.
            if node is x or node.operation in operations.ELEMENTWISE:
                self._tensors[node] = self._added(node)
        return self._tensors[x]

    def _added(self, x: Expression) -> Wired:
        name, setting = x.operation, x.setting
        if name == "reshape":
            return self._reshape(x.operands[0], x.shape)
        if name in (*_REDUCTIONS, "argmax"):
            return self._reduction(x, keepdims=True)
        if name == "gather" and len(x.operands) > 2:
            return self.tensor(_by_flat_index(x))
        limits = [each.number for each in x.operands[1:]]
        if name == "clip" and None not in limits:
            low, high = (
                None if n == end else n
                for n, end in zip(limits, (-math.inf, math.inf), strict=True)
            )
            clip: tl.Layer = tl.layers.Clip(low, high)
            return clip(self.tensor(x.operands[0]))
        if name == "logaddexp" and limits == [0]:
            return tl.layers.Activation("softplus")(self.tensor(x.operands[0]))
        inputs = list(map(self.tensor, x.operands))
        match name:
            case "constant" | "unset":
                plain = tl.layers.Constant(x.value if name == "constant" else 0.0)()
                is_wide = x.dtype == "float64" and name == "constant"
                return tl.layers.Constant(x.value, "float64")() if is_wide else _cast(plain, x)
            case "size":
                return self._size(setting)
            case "arange":
                bounds = map(operations.of_size, (0, *x.shape, 1))
                return tl.layers.Range()(*map(self.tensor, bounds))
            case "cast":
                return _cast(inputs[0], x)
            case "sigmoid" | "tanh":
                return tl.layers.Activation(name)(*inputs)
            case "activate" if setting.owner is type(setting.activation):
                return tl.layers.Activation(setting.activation)(*inputs)
            case "activate":  # A subclass calls its parent's code, which no layer can name.
                return inspect.unwrap(setting.owner.forward)(setting.activation, np, *inputs)  # type: ignore[no-any-return]
            case "softmax" | "log_softmax":
                return (tl.layers.Softmax if name == "softmax" else tl.layers.LogSoftmax)(*setting)(
                    *inputs
                )
            case "broadcast":
                return self._broadcast(inputs[0], x)
            case "transpose":
                return tl.layers.Transpose(setting)(*inputs)
            case "slice":
                return self._slice(inputs[0], x)
            case "concatenate":
                return tl.layers.Concatenate(setting)(*inputs)
            case "cumsum":
                return tl.layers.CumSum(setting)(*inputs)
            case "cummax":
                return tl.layers.CumMax(setting)(*inputs)
            case "cumprod":
                return tl.layers.CumProd(setting)(*inputs)
            case "windows":
                return tl.layers.Windows(setting.width, setting.step, setting.axis)(*inputs)
            case "gather":
                return tl.layers.Gather(setting)(*inputs)
            case "latest":
                order = Tracer(operations.arange(x.operands[0].size)) + 1
                given = operations.zeros(x.shape, x.dtype), order.astype(x.dtype).expression
                zeros, numbers = map(self.tensor, given)
                return tl.layers.ScatterND("max")(zeros, tl.layers.Unsqueeze(1)(*inputs), numbers)
            case "pad":
                return tl.layers.Pad(setting[0], mode=setting[1])(inputs[0], None, None, inputs[1])
        if name not in _LAYERS:
            return tl.layers.Elementwise(name)(*inputs)  # type: ignore[arg-type, no-any-return]
        layer: tl.Layer = getattr(tl.layers, _LAYERS[name])()
        return layer(*inputs)

    def _reduction(self, x: Expression, *, keepdims: bool) -> tl.Tensor:
        source = self.tensor(x.operands[0])
        if x.operation == "argmax":
            return tl.layers.ArgMax(x.setting[0], keepdims)(source)
        layer: tl.Layer = getattr(tl.layers, _REDUCTIONS[x.operation])(x.setting, keepdims)
        return layer(source)

    def _reshape(self, x: Expression, shape: tl.Shape) -> Wired:
        """Name as few sizes as will do, so that the node shows which axes it keeps."""
        is_new = x.operation in (*_REDUCTIONS, "argmax") and x not in self._tensors
        if is_new and shape == tuple(n for at, n in enumerate(x.shape) if at not in x.setting):
            return self._reduction(x, keepdims=False)
        source = self.tensor(x)
        if (added := _ones_added(x.shape, shape)) is not None:
            return tl.layers.Unsqueeze(added)(source)
        if (removed := _ones_added(shape, x.shape)) is not None:
            return tl.layers.Squeeze(removed)(source)
        kept = dict(enumerate(x.shape))
        asked = [0 if _is_free(n) and kept.get(at) == n else n for at, n in enumerate(shape)]
        free = [at for at, size in enumerate(asked) if _is_free(size)]
        if len(free) == 1 and 0 not in shape:
            others = math.prod(size for at, size in enumerate(shape) if at != free[0])
            asked[free[0]] = -1 if x.size // others == shape[free[0]] else shape[free[0]]
        if sizes.free_axes(shape if 0 in shape else asked):
            return tl.layers.Reshape(allow_zero=True)(source, self._vector(shape))
        return tl.layers.Reshape(tuple(asked), allow_zero=0 in shape)(source)

    def _broadcast(self, source: Wired, x: Expression) -> tl.Tensor:
        own = (None,) * (x.ndim - source.ndim) + x.operands[0].shape
        asked = tuple(1 if old == new else new for old, new in zip(own, x.shape, strict=True))
        if not sizes.free_axes(asked):
            return tl.layers.Expand(asked)(source)
        return tl.layers.Expand()(source, self._vector(x.shape))

    def _slice(self, source: Wired, x: Expression) -> tl.Tensor:
        cut = x.setting
        fixed = [None if _is_free(bound) else bound for bound in (cut.start, cut.stop)]
        layer = tl.layers.Slice(fixed[0], fixed[1], cut.axis, cut.step)
        free = [
            self.tensor(operations.of_size(n)) if _is_free(n) else None
            for n in (cut.start, cut.stop)
        ]
        return layer(source) if free == [None, None] else layer(source, *free)

    def _vector(self, shape: tl.Shape) -> Wired:
        """Return a shape as a tensor."""
        for x in self._operands:
            if spec_of(x).shape == shape:
                return tl.layers.Shape()(x)
        return self.tensor(expression_of(list(shape)))

    def _size(self, size: sizes.Size) -> Wired:
        """Read a size from the nearest tensor that has it, or else work it out from its axes."""
        for x in ancestors(self._operands):
            spec = spec_of(x)
            if size in spec.shape:
                axis = spec.shape.index(size)
                return tl.layers.Squeeze(0)(tl.layers.Shape(axis, axis + 1)(x))
            if size in (elements := spec.sizes[spec.ndim :]) and len(elements) == spec.size:
                at = self.tensor(constant(elements.index(size)))
                return tl.layers.Gather(0)(tl.layers.Reshape((-1,))(x), at)
        axes = {axis: Tracer(operations.of_size(axis)) for axis in size.axes if axis != size}
        return self.tensor(sizes.evaluate(size, axes).expression)


def _is_free(size: object) -> bool:
    return isinstance(size, sizes.Size)


def _cast(x: Wired, like: Expression) -> Wired:
    wanted = None if like.dtype is FLOAT else like.dtype.name
    return x if x.dtype == wanted else tl.layers.Cast(wanted or "float")(x)  # type: ignore[arg-type]


def _ones_added(short: tl.Shape, long: tl.Shape) -> tuple[int, ...] | None:
    """Return the axes of size 1 that make `long` of `short`, or None if that takes more."""
    added: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(added) :][:1] != (size,):
            if size != 1:
                return None
            added.append(axis)
    return tuple(added) if len(long) - len(added) == len(short) else None


def _by_flat_index(x: Expression) -> Expression:
    """Return a gather along several axes as one along a single axis."""
    source, *indices = x.operands
    # Looking an index up checks its range, and counts a negative one from the end.
    checked = [
        (Tracer(operations.gather(operations.arange(size), [index])), size)
        for index, size in zip(indices, source.shape, strict=False)
    ]
    flat = functools.reduce(
        lambda total, pair: total * pair[1] + pair[0], checked[1:], checked[0][0]
    )
    lead, rest = source.shape[: len(indices)], source.shape[len(indices) :]
    return operations.gather(
        operations.reshape(source, (math.prod(lead), *rest)), [flat.expression]
    )
