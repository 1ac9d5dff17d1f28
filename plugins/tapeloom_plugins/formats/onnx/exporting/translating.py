"""Writing traced expressions as ONNX nodes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formats.onnx.exporting.elements import element, widened
from tapeloom_plugins.formats.onnx.exporting.scanning import Scan
from tapeloom_plugins.formats.onnx.exporting.writing import END, Export, sources_in, tensor_type
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Expression, held_as, in_order, make
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.recording import record
from tapeloom_plugins.formulas.tracer import Tracer, call, expression_of

_DRAWS = {"random": "RandomUniformLike", "standard_normal": "RandomNormalLike"}


def translate(
    node: Export,
    outputs: Iterable[Expression],
    leaves: Mapping[str, str] = {},
    *,
    written: dict[Expression, str] | None = None,
) -> list[str]:
    """Write expressions, and return their ONNX names.

    Args:
        node: Where to write. Its dtype is that of the model's floats.
        outputs: The expressions.
        leaves: ONNX names, by the leaves' names.
        written: The names of expressions that the graph has already. New ones are added.
    """
    return list(map(_Writer(node, leaves, {} if written is None else written).name, outputs))


def shape_vector(node: Export, shape: Sequence[sizes.Length]) -> str:
    """Write sizes, which may follow free axes, as a vector."""
    return _Writer(node, {}, {}).vector(shape)


class _Writer:
    def __init__(
        self, node: Export, leaves: Mapping[str, str], names: dict[Expression, str]
    ) -> None:
        self._node, self._leaves, self._names = node, leaves, names
        own = {name: spec for name, spec in zip(node.inputs, node.specs, strict=False) if name}
        self._sources = {**node.draft.sources, **sources_in(own)}

    def name(self, root: Expression) -> str:
        """Write an expression, and whatever it needs that is not written yet."""
        for x in in_order([root], self._names):
            if x not in self._names:
                self._names[x] = self._write(self._node.with_dtype(self._dtype(x)), x)
        return self._names[root]

    def _dtype(self, x: Expression) -> np.dtype[np.generic]:
        return held_as(x.dtype, self._node.dtype)

    def vector(self, shape: Sequence[sizes.Length]) -> str:
        is_free = sizes.free_axes(shape)
        return self.name(expression_of(list(shape))) if is_free else self._node.integers(*shape)  # type: ignore[arg-type]

    def _size(self, node: Export, size: sizes.Size) -> str:
        if source := self._sources.get(size):
            if source.is_axis:
                return node.add("Gather", node.add("Shape", source.name), source.position)
            elements = node.add("Reshape", source.name, node.integers(-1))
            return node.add(
                "Gather", node.add("Cast", elements, to=tensor_type("int64")), source.position
            )
        if size.axes == (size,):
            raise tl.UsageError(
                "needs a size that none of the graph's values has. Fix the inputs' sizes with "
                "tapeloom.tasks.set_input_shapes."
            )
        axes = {axis: Tracer(operations.of_size(axis)) for axis in size.axes}
        return self.name(sizes.evaluate(size, axes).expression)

    def _write(self, node: Export, x: Expression) -> str:
        add, setting, operands = node.add, x.setting, [self._names[each] for each in x.operands]
        given = node.with_dtype(self._dtype(x.operands[-1])) if x.operands else node
        match x.operation:
            case "leaf":
                return self._leaves[setting]
            case "constant" | "unset":
                with np.errstate(over="ignore"):
                    return node.constant(x.value if x.operation == "constant" else 0)
            case "size":
                return self._size(node, setting)
            case "scan" | "nested":
                name = node.draft.fresh(f"{node.name}/parts")
                node.draft.parts[name] = self._parts(node, x, operands)
                return name
            case "final" | "steps" | "result":
                return node.draft.parts[operands[0]](x)
            case "arange":
                return add("Range", 0, self.name(operations.of_size(x.shape[0])), 1)
            case "activate":
                return node.activate(setting.activation, operands[0], setting.owner)
            case "slope":
                return self.name(_traced_slope(x, node.dtype))
            case "convolve" | "spread":
                operator = "Conv" if x.operation == "convolve" else "ConvTranspose"
                steps = {"strides": setting.strides, "dilations": setting.dilations}
                return add(operator, *operands, group=setting.groups, **steps)
            case "window_argmax":
                steps = {"strides": setting.strides, "dilations": setting.dilations}
                _, places = node.add_many(
                    "MaxPool", 2, *operands, kernel_shape=setting.kernel, **steps
                )
                return places
            case "cast":
                return add("Cast", *operands, to=tensor_type(node.dtype))
            case "sum" if x.kind == "f" and _is_square(x.operands[0]):
                base = self._names[x.operands[0].operands[0]]
                return add("ReduceSumSquare", base, node.integers(*setting))
            case "sum" | "prod" | "max":
                operator = f"Reduce{x.operation.title()}"
                return widened(node, operator, *operands, axes=node.integers(*setting))
            case "argmax":
                return widened(given, "ArgMax", *operands, axis=setting[0])
            case "cumsum":
                return widened(node, "CumSum", *operands, axes=node.constant(setting, "int64"))
            case "cumprod":
                return self.name(_by_logarithms(x))
            case "windows":
                return self.name(_as_gather(x))
            case "latest":
                zeros, count = add("Expand", 0, self.vector(x.shape)), x.operands[0].size
                order = operations.cast((Tracer(operations.arange(count)) + 1).expression, x.dtype)
                return add("ScatterElements", zeros, *operands, self.name(order), reduction="max")
            case "matmul":
                return widened(node, "MatMul", *operands)
            case "broadcast":
                return add("Expand", *operands, self.vector(x.shape))
            case "reshape":
                return self._reshape(node, x, operands[0])
            case "transpose":
                return add("Transpose", *operands, perm=setting)
            case "slice":
                return self._slice(node, x, operands[0])
            case "concatenate":
                return add("Concat", *operands, axis=setting)
            case "gather" if len(operands) == 2:
                return add("Gather", *operands, axis=setting)
            case "gather":
                return add("GatherND", operands[0], self._index_rows(node, x))
            case "scatter":
                return self._scatter(node, x)
            case "random" if node.draft.training:
                return _draw(node, setting.method, self.vector(x.shape))
            case "random":
                raise tl.UsageError(
                    "draws random numbers when it predicts, which a file cannot repeat. Draw them "
                    "only if call.training."
                )
        return element(given, x.operation, *operands)

    def _parts(
        self, node: Export, x: Expression, operands: list[str]
    ) -> Callable[[Expression], str]:
        """Write a scan or a nested graph, and return what names each of its results."""
        if x.operation == "nested":
            names: list[str] = x.setting.write(node, operands)
            return lambda result: names[int(result.setting)]
        if not x.setting.entries:  # ONNX takes the number of steps from a sequence.
            operands = [*operands, self.name(operations.arange(x.setting.length))]
        return Scan(node, x.setting, operands, translate).result

    def _reshape(self, node: Export, x: Expression, source: str) -> str:
        """Where only axes of size 1 come and go, no size need be named."""
        old, new = x.operands[0].shape, x.shape
        if [size for size in old if size != 1] != [size for size in new if size != 1]:
            return node.add("Reshape", source, self.vector(new), allowzero=1)
        for operator, shape in (("Squeeze", old), ("Unsqueeze", new)):
            if axes := [axis for axis, size in enumerate(shape) if size == 1]:
                source = node.add(operator, source, node.integers(*axes))
        return source

    def _slice(self, node: Export, x: Expression, source: str) -> str:
        """ONNX clamps bounds as Python does, but for a backward slice's start before the first."""
        cut, step = x.setting, x.setting.step or 1
        start, stop = cut.start, cut.stop
        if (
            step < 0
            and start is not None
            and sizes.lowest(start + x.operands[0].shape[cut.axis]) < 0
        ):
            backward = operations.cut(x.operands[0], cut.axis, slice(None, None, -1))
            mirrored = slice(-1 - start, None if stop is None else -1 - stop, -step)
            return self.name(operations.cut(backward, cut.axis, mirrored))
        start = (0 if step > 0 else -1) if start is None else start
        stop = (END if step > 0 else -END) if stop is None else stop
        return node.add("Slice", source, *(self.vector([n]) for n in (start, stop, cut.axis, step)))

    def _scatter(self, node: Export, x: Expression) -> str:
        """Work on (before, places, after). ONNX Runtime's ScatterND loses sums among threads."""
        (values, *indices), first = x.operands, x.setting
        own = operations.broadcast_shapes(*(index.shape for index in indices))
        indexed, places = x.shape[first : first + len(indices)], Tracer(indices[0])
        for index, size in zip(map(Tracer, indices[1:]), indexed[1:], strict=True):
            places = places * size + index % size
        before, after = math.prod(x.shape[:first]), math.prod(x.shape[first + len(indices) :])
        column = operations.broadcast(places.expression, own)
        column = operations.reshape(column, (1, math.prod(own), 1))
        parts = operations.reshape(values, (before, math.prod(own), after))
        zeros = operations.zeros((before, math.prod(indexed), after), x.dtype)
        given = map(self.name, (zeros, operations.broadcast(column, parts.shape), parts))
        sums = node.add("ScatterElements", *given, axis=1, reduction="add")
        return node.add("Reshape", sums, self.vector(x.shape), allowzero=1)

    def _index_rows(self, node: Export, x: Expression) -> str:
        """Return the indices of a gather, broadcast and stacked on a new last axis."""
        shape = operations.broadcast_shapes(*(index.shape for index in x.operands[1:]))
        columns = (operations.broadcast(index, shape) for index in x.operands[1:])
        stacked = [operations.reshape(column, (*shape, 1)) for column in columns]
        return self.name(operations.concatenate(stacked, len(shape)))


def _is_square(x: Expression) -> bool:
    return x.operation == "multiply" and x.operands[0] is x.operands[1]


def _traced_slope(x: Expression, precision: DTypeLike) -> Expression:
    """Return what an activation's own `slope` computes."""
    activation, method = x.setting.activation, x.setting.owner.slope

    def run() -> dict[str, Expression]:
        return {"": expression_of(method(activation, xp, *map(Tracer, x.operands)))}

    slope = record(method, precision, run)[""]
    return operations.broadcast(operations.cast(slope, x.dtype), x.shape)


def _by_logarithms(x: Expression) -> Expression:
    """Return a running product, which ONNX lacks, from running sums in float64."""
    factors, axis = Tracer(operations.cast(x.operands[0], np.dtype(np.float64))), x.setting
    logarithms = Tracer(operations.elementwise("log", abs(factors).expression))
    size = np.exp(logarithms.cumsum(axis))
    product = np.where((factors < 0).cumsum(axis) % 2 == 1, -size, size)
    return operations.cast(expression_of(product if x.kind == "f" else np.rint(product)), x.dtype)


def _as_gather(x: Expression) -> Expression:
    """Return windows as the elements at their positions."""
    axis, count = x.setting.axis, x.shape[x.setting.axis]
    starts = Tracer(operations.arange(count))[:, None] * x.setting.step
    # Left unfolded, since a file need not hold every position of every window.
    offsets = operations.arange(x.setting.width)
    index = make("add", [starts.expression, offsets], (count, x.setting.width), offsets.dtype)
    gathered = operations.gather(x.operands[0], [index], axis)
    return expression_of(call("moveaxis", Tracer(gathered), axis + 1, -1))


def _draw(node: Export, method: str, shape: str) -> str:
    """Return new random numbers in each run, as a method of NumPy's generator would give them."""
    if method not in _DRAWS:
        raise tl.UsageError(
            f"draws from call.random.{method}, which ONNX lacks. Use random, uniform, normal or "
            "standard_normal."
        )
    return node.add(_DRAWS[method], node.add("Expand", 0, shape))
