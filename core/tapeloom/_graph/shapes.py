"""Working out every value's shape, and computing in advance what depends on shapes alone.

A layer's `output` method is its shape rule. Computing a node in advance is called folding. Both
work at concrete sizes and, with a `Size` for each free axis, at all sizes at once.
"""

import contextlib
import math
import operator
from collections.abc import Collection, Mapping, Sequence

import attrs
import numpy as np
from numpy.typing import DTypeLike

from tapeloom._base.errors import UsageError
from tapeloom._base.memory import allocating
from tapeloom._graph import conditions, sizes
from tapeloom._graph.call import Array, Call, Site, Spec
from tapeloom._graph.empty import prepare
from tapeloom._graph.graph import Graph
from tapeloom._graph.node import Node
from tapeloom._graph.sizes import Size

_MISFITS = (ValueError, TypeError, IndexError, AttributeError, ArithmeticError, MemoryError)
_LONGEST_SHAPE = 64  # A longer array of sizes is no shape, so its elements are not followed.
_SAMPLES = (64, 240, 3, 2)
_VAST = 20_011


def place(
    node: Node, inputs: Sequence[Spec | None], dtype: DTypeLike, *, training: bool = False
) -> Site:
    """Apply a node's shape rule to its inputs."""
    layer = node.layer
    try:
        for position, spec in enumerate(inputs):
            if position in layer.value_inputs and spec is not None and spec.value is None:
                raise UsageError(f"needs input {position} to depend only on constants and shapes.")
        outputs = (_free_outputs if _any_free(*inputs) else _outputs)(node, inputs, dtype)
    except UsageError as error:
        raise UsageError(f"{node} {error}") from None
    except _MISFITS as error:
        shapes = [None if spec is None else spec.shape for spec in inputs]
        raise UsageError(f"{node} cannot take inputs of shapes {shapes}: {error}") from error
    return Site(node, tuple(inputs), outputs, training=training, dtype=dtype)


def _any_free(*specs: Spec | None) -> bool:
    return any(map(operator.attrgetter("is_free"), filter(None, specs)))


def _outputs(node: Node, inputs: Sequence[Spec | None], dtype: DTypeLike) -> tuple[Spec, ...]:
    result = node.layer.output(*inputs)
    outputs = (result,) if isinstance(result, Spec) else result
    if not isinstance(outputs, tuple) or not all(isinstance(spec, Spec) for spec in outputs):
        raise UsageError(f"must return a Spec or a tuple of them from output: {result!r}.")
    if any(not isinstance(size, Size) and size < 0 for spec in outputs for size in spec.shape):
        raise UsageError(f"would give shape {outputs[0].shape}. Give it a larger input.")
    # A rule may hand back its input, whose value is not the output's.
    return tuple(Spec(tuple(s.shape), dtype if s.dtype == Spec.FLOAT else s.dtype) for s in outputs)


def _free_outputs(node: Node, inputs: Sequence[Spec | None], dtype: DTypeLike) -> tuple[Spec, ...]:
    """Return outputs that hold at all sizes. An axis on which the cases disagree is unknown."""
    try:
        found = [case.result for case in conditions.cases(lambda: _outputs(node, inputs, dtype))]
    except (UsageError, *_MISFITS) as error:
        if (sampled := _sampled_outputs(node, inputs, dtype, error)) is None:
            raise
        return sampled
    with conditions.comparing_formulas():
        return tuple(
            specs[0].with_shape(
                *(s[0] if len(set(s)) == 1 else Size.unknown() for s in _axes(specs))
            )
            for specs in zip(*found, strict=False)
        )


def _axes(specs: Sequence[Spec]) -> list[tuple[int, ...]]:
    """Return each axis's size in each of the specs that have the rank of the first."""
    return list(zip(*(spec.shape for spec in specs if spec.ndim == specs[0].ndim), strict=True))


def _sampled_outputs(
    node: Node, inputs: Sequence[Spec | None], dtype: DTypeLike, cause: Exception
) -> tuple[Spec, ...] | None:
    """Return the outputs of a rule that takes only plain numbers, or None if it refuses them too.

    An axis counts as fixed, or as one of the inputs', only if it is so from tiny sizes to vast.
    """
    axes = sizes.free_axes(size for spec in inputs if spec for size in spec.sizes)
    found, errors = [], []
    samples = [dict.fromkeys(axes, size) for size in _SAMPLES]
    samples += [dict.fromkeys(axes, 2) | {axis: _VAST} for axis in axes]
    for values in samples:
        try:
            found.append((values, _outputs(node, [s and s.at(values) for s in inputs], dtype)))
        except (UsageError, *_MISFITS) as error:
            errors.append(error)
    if not found and isinstance(cause, conditions.FreeSizeError):
        raise errors[0]
    given = [size for spec in inputs if spec for size in spec.shape]

    def size_of(seen: tuple[int, ...]) -> sizes.Length:
        for size in (seen[0], *given) if len(seen) == len(found) > 1 else ():
            if all(sizes.evaluate(size, at) == n for (at, _), n in zip(found, seen, strict=True)):
                return size
        return Size.unknown()

    columns = zip(*(outputs for _, outputs in found), strict=False)
    return tuple(specs[0].with_shape(*map(size_of, _axes(specs))) for specs in columns) or None


def fold(site: Site, limit: float = math.inf) -> tuple[Spec, ...] | None:
    """Return the outputs with their values, if they follow from known values and shapes."""
    layer = site.node.layer
    if layer.stochastic or site.node.parameters:
        return None
    read = [None if at in layer.shape_inputs else spec for at, spec in enumerate(site.inputs)]
    if any(spec is not None and spec.value is None for spec in read):
        return None
    inputs = [None if spec is None else spec.value for spec in read]
    if _any_free(*site.inputs, *site.outputs):
        return _folded_sizes(site, inputs)
    if any(spec.size > limit for spec in site.outputs):
        return tuple(map(with_unknown_value, site.outputs))
    if layer.is_view(site):
        return (Spec(site.outputs[0].shape, site.outputs[0].dtype, _viewed(site, inputs)),)
    outputs = [_allocate(site, spec) for spec in site.outputs]
    _run_once(site, inputs, outputs)
    return tuple(Spec(value.shape, value.dtype, value) for value in outputs)


def _viewed(site: Site, inputs: Sequence[Array | None]) -> Array:
    return np.asarray(inputs[0]).reshape(site.outputs[0].shape)


def _run_once(site: Site, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> None:
    """Fill `outputs` by the forward pass of a layer without parameters, on NumPy."""
    scratch = {
        name: _allocate(site, Spec(request.shape, request.dtype or outputs[0].dtype))
        for name, request in site.node.layer.scratch(site).items()
    }
    unwanted = (None,) * len(inputs)
    call = Call(np, site, tuple(inputs), tuple(outputs), {}, scratch, input_gradients=unwanted)
    forward, _ = prepare(call)
    try:
        with np.errstate(all="ignore"):
            forward()
    except UsageError as error:
        raise UsageError(f"{site.node} {error}") from None


def with_unknown_value(spec: Spec) -> Spec:
    """Return the spec of a value that is known once the model is bound, but not yet."""
    shape = () if sizes.free_axes(spec.shape) or spec.size > _LONGEST_SHAPE else spec.shape
    unknown = [Size.unknown(-math.inf) for _ in range(math.prod(shape))]
    return Spec(spec.shape, spec.dtype, np.array(unknown, object).reshape(shape))


def _folded_sizes(site: Site, inputs: Sequence[Array | None]) -> tuple[Spec, ...]:
    """Follow sizes through a graph's arithmetic on shapes, by running it on arrays of them."""
    read = [spec for spec, value in zip(site.inputs, inputs, strict=True) if value is not None]
    outputs = tuple(map(with_unknown_value, site.outputs))
    with conditions.comparing_formulas():
        if any(np.asarray(spec.value).shape != spec.shape for spec in (*read, *outputs)):
            return outputs
    arrays = [np.empty(spec.shape, object) for spec in outputs]
    try:
        with conditions.unconditionally():
            if site.node.layer.is_view(site):
                arrays[0][...] = _viewed(site, inputs)
            else:
                _run_once(site, inputs, arrays)
    except Exception:  # Few layers are written for arrays of objects, and they fail in any way.
        return outputs
    # A size stays a formula only through whole numbers, whose arithmetic is exact.
    is_exact = all(spec.dtype.kind in "iu" for spec in outputs)
    is_exact &= all(spec.dtype.kind != "f" for spec in read)
    for array, spec in zip(arrays, outputs, strict=True):
        for at, element in np.ndenumerate(array):
            if not isinstance(element, Size):
                array[at] = np.array(element).astype(spec.dtype).item()
            elif not is_exact:
                array[at] = Size.unknown(-math.inf)
    return tuple(
        Spec(spec.shape, spec.dtype, a if sizes.free_axes(a.flat) else a.astype(spec.dtype))
        for spec, a in zip(outputs, arrays, strict=True)
    )


def _allocate(site: Site, spec: Spec) -> Array:
    size = spec.size * spec.dtype.itemsize
    with allocating(size, lambda: f"{site.node}, with an array of shape {spec.shape},"):
        return np.empty(spec.shape, spec.dtype)


def infer(
    graph: Graph,
    inputs: Mapping[str, Spec | None],
    dtype: DTypeLike,
    *,
    training: bool = False,
    stateful: bool | Collection[str] = False,
) -> tuple[list[Site], dict[str, Spec]]:
    """Return the sites that are left to run after folding, and the spec of every value.

    `stateful` says whether nodes carry state, or names those that do.
    """
    specs = {name: spec for name, spec in inputs.items() if spec is not None}
    specs.update({str(source.name): Spec(source.shape, dtype) for source in graph.parameters})
    sites, waiting = [], list(reversed(graph.nodes))
    while waiting:
        node = waiting.pop()
        if (
            read := tuple([name if name in specs else None for name in node.inputs])
        ) != node.inputs:
            node = attrs.evolve(node, inputs=read)
        given = [specs[name] if name else None for name in read]
        if (parts := _inlined(node, given, dtype)) is not None:
            waiting += reversed(parts)
            continue
        site = place(node, given, dtype, training=training)
        if len(site.outputs) != len(node.outputs):
            raise UsageError(f"{node} gives {len(site.outputs)} outputs, not {len(node.outputs)}.")
        folded = fold(site)
        specs.update(zip(node.outputs, folded or site.outputs, strict=True))
        if folded is None:
            try:
                carries = stateful if isinstance(stateful, bool) else node.name in stateful
                state = node.layer.state(*site.inputs) if carries else {}
                parameters = _parameter_specs(site, specs)
            except UsageError as error:
                raise UsageError(f"{node} {error}") from None
            carried = {role: Spec(shape, dtype) for role, shape in state.items()}
            sites.append(
                Site(node, site.inputs, site.outputs, parameters, carried, training, dtype=dtype)
            )
    return sites, specs


def free_specs(graph: Graph, dtype: DTypeLike) -> dict[str, Spec]:
    """Return the spec of every value, with a `Size` wherever one follows the free axes."""
    inputs = {source.name: source.spec(dtype) for source in graph.inputs}
    inputs |= {k: with_unknown_value(inputs[k]) for k in graph.deciding_values() & inputs.keys()}
    return infer(graph, inputs, dtype)[1]


def _inlined(node: Node, inputs: Sequence[Spec | None], dtype: DTypeLike) -> list[Node] | None:
    """Return the nodes that take a node's place, if they are the same at all sizes."""
    if not _any_free(*inputs):
        return node.layer.inlined_nodes(node, inputs, dtype)
    with contextlib.suppress(conditions.FreeSizeError), conditions.unconditionally():
        return node.layer.inlined_nodes(node, inputs, dtype)
    return None


def _parameter_specs(site: Site, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Return the specs of a node's parameters, which must be those that its layer declares."""
    uses, layer = site.node.parameters, site.node.layer
    given = {
        role: Spec(specs[use.name].shape[:: -1 if use.transposed else 1], specs[use.name].dtype)
        for role, use in uses.items()
    }
    if not (is_free := _any_free(*site.inputs, *given.values())):
        declared = layer.parameters(*site.inputs)
    else:
        try:
            with conditions.unconditionally():
                declared = layer.parameters(*site.inputs)
        except (UsageError, TypeError):  # They follow a free axis, so each binding checks them.
            return given
    if declared.keys() != uses.keys():
        raise UsageError(f"needs the parameters {list(declared)}, but has {list(uses)}.")
    for role, spec in given.items():
        if (sizes.differ if is_free else operator.ne)(spec.shape, declared[role].shape):
            raise UsageError(
                f"needs a {role} of shape {declared[role].shape} for an input of shape "
                f"{site.inputs[0].shape}, but {uses[role].name!r} gives {spec.shape}."
            )
    return given
