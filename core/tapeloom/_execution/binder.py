"""The binder, which prepares a graph for each set of input shapes that arrives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._base.forks import delaying_forks
from tapeloom._base.memory import allocating, fits, too_large
from tapeloom._contracts.activation import Activation
from tapeloom._contracts.backend import Backend
from tapeloom._execution.binding import Binding, Buffers
from tapeloom._execution.layout import Layout, trace_gradients
from tapeloom._graph.call import Context, Site, Spec
from tapeloom._graph.graph import Graph
from tapeloom._graph.node import Node
from tapeloom._graph.shapes import infer
from tapeloom._plugins.component import copy_of
from tapeloom._plugins.services import service

_ALWAYS_KEPT = 64  # Bindings. More are kept while they fit in the budget.
_BUDGET_BYTES = 2**26
_BYTES_PER_NODE = 2**15  # Roughly what a node's call, views and kernel jobs take.


@attrs.frozen
class Mode:
    """What a binder's passes compute.

    Attributes:
        training: Whether layers behave as in training.
        stateful: The nodes that start from, and leave, carried state.
        sources: The parameters and inputs whose gradients are wanted.
        seeded: The positions of the outputs that gradients start from.
        stopped: The nodes that pass no gradient.
        tuned: Whether the backend may swap in its kernels.
        scored: For each loss: its node, the value that it scores, and its weights and mask.
        follows_masks: Whether what masks and lengths leave out has yet to be kept from the rest.
    """

    training: bool = False
    stateful: Collection[str] = ()
    sources: frozenset[str] = frozenset()
    seeded: Collection[int] = ()
    stopped: Collection[str] = ()
    tuned: bool = True
    scored: Sequence[tuple[str, str, Sequence[str]]] = ()
    follows_masks: bool = True


class DeriveSites(Protocol):
    def __call__(
        self, sites: list[Site], outputs: Collection[str], *, join: bool
    ) -> list[Site]: ...


class LeaveOut(Protocol):
    def __call__(
        self,
        graph: Graph,
        find_specs: Callable[[], Mapping[str, Spec]],
        scored: Sequence[tuple[str, str, Sequence[str]]],
        statistics: Collection[str],
        *,
        gradients: bool,
        stateful: Collection[str] = (),
    ) -> Graph: ...


def _footprint(layout: Layout) -> int:
    """Estimate a binding's bytes outside the arena. Constants and state are each held twice."""
    specs = [slot.spec for slot in layout.values.values() if slot.spec.value is not None]
    specs += [spec for placement in layout.placements for spec in placement.site.state.values()]
    arrays = sum(spec.size * spec.dtype.itemsize for spec in specs)
    return _BYTES_PER_NODE * len(layout.placements) + 2 * arrays


def _with_own_activations(node: Node, backend: Backend) -> Node:
    """Give a model its own copies of activations, so that a new model traces them anew."""
    layer = node.layer
    fields = attrs.asdict(layer, recurse=False).items()
    if not (found := {name: value for name, value in fields if isinstance(value, Activation)}):
        return node
    if (key := (Activation, id(layer))) not in backend.memo:
        own = copy_of(layer, {name: copy_of(activation, {}) for name, activation in found.items()})
        backend.memo[key] = own, layer  # While the layer lives, its id is its own.
    return attrs.evolve(node, layer=backend.memo[key][0])


class Binder:
    """The maker of a graph's bindings. It keeps the latest ones, by their inputs' shapes.

    Only one binding runs at a time, so they all share one arena.
    """

    def __init__(self, graph: Graph, buffers: Buffers, backend: Backend, mode: Mode) -> None:
        graph = attrs.evolve(graph.with_gradient_scales().pruned(), inputs=graph.inputs)
        nodes = (_with_own_activations(node, backend) for node in graph.nodes)
        self.graph = attrs.evolve(graph, nodes=tuple(nodes))
        self.buffers, self.backend, self.mode = buffers, backend, mode
        self.dtype = buffers.parameters.flat.dtype
        self.context = Context()
        deciding = self.graph.deciding_values()
        self.deciding = [at for at, source in enumerate(graph.inputs) if source.name in deciding]
        weightings = {name for *_, names in mode.scored for name in names}
        self._weightings = [
            (at, s.name) for at, s in enumerate(graph.inputs) if s.name in weightings
        ]
        self._shared = frozenset(buffers.parameters)
        self._has_lengths = any(
            any(node.inputs[at : at + 1])
            for node in graph.nodes
            for at in node.layer.padding_inputs
        )
        self._bindings: dict[tuple[object, ...], Binding] = {}
        self._layouts: dict[tuple[object, ...], Layout] = {}
        self._footprint = 0
        self._memos: dict[str, dict[object, object]] = {}
        self._arena = backend.zeros(0, np.uint8)

    def bind(self, arrays: Sequence[Any]) -> Binding:
        """Return the binding for these input arrays."""
        parts: list[Any] = [None if a is None else (a.shape, a.dtype) for a in arrays]
        for position in self.deciding:
            parts.append(arrays[position].tobytes())
        zeroing = []
        for position, name in self._weightings:
            if arrays[position] is not None and not arrays[position].all():
                zeroing.append(name)
        key = *parts, *zeroing
        binding = self._bindings.get(key)
        if binding is None:
            with delaying_forks():  # Tracing takes locks, such as those of cached properties.
                layout = self._layouts.get(key) or self.plan(
                    self.specs(arrays), zeroing, must_fit=True
                )
            if layout.size > self._arena.size:
                self._grow(layout)
            if key not in self._layouts:
                self._keep(key, layout)
            inputs, outputs = [s.name for s in self.graph.inputs], list(self.graph.outputs.values())
            with delaying_forks(), self.backend.on_device():
                binding = self._bindings[key] = Binding(
                    layout, self._arena, self.buffers, self.context, self.backend, inputs, outputs
                )
        return binding

    def _keep(self, key: tuple[object, ...], layout: Layout) -> None:
        """Remember a layout, and forget the oldest if there is no room for them."""
        self._layouts[key] = layout
        self._footprint += _footprint(layout)
        while len(self._layouts) > _ALWAYS_KEPT and self._footprint > _BUDGET_BYTES:
            oldest = next(iter(self._layouts))
            self._bindings.pop(oldest, None)
            self._footprint -= _footprint(self._layouts.pop(oldest))

    def _grow(self, layout: Layout) -> None:
        """Replace the arena. The bindings go with it, but their layouts hold in any arena."""
        # Headroom after the first time, so that growing lengths do not rebind each step.
        size = max(layout.size, self._arena.size * 9 // 8)
        self._bindings.clear()
        self._arena = self.backend.zeros(0, np.uint8)  # Free the old one first.
        with allocating(size, layout.describe_largest, on_host=self.backend.xp is np):
            self._arena = self.backend.zeros(size, np.uint8)

    def plan(
        self,
        inputs: Mapping[str, Spec | None],
        zeroing: Collection[str] = (),
        *,
        must_fit: bool = False,
    ) -> Layout:
        """Check shapes, fold, drop needless backward work, tune, derive, and lay out buffers.

        `zeroing` names the weights and masks that leave something out.
        """
        mode, outputs = self.mode, list(self.graph.outputs.values())
        sites, specs = infer(
            self._leaving_out(inputs, zeroing),
            inputs,
            self.dtype,
            training=mode.training,
            stateful=mode.stateful,
        )
        if must_fit:  # Tracing and scratch requests may take time or memory that grows with sizes.
            self._refuse_huge_values(sites)
        ends = [outputs[position] for position in mode.seeded]
        wanted, needed = trace_gradients(sites, mode.sources, ends, mode.stopped)
        statistics = self.buffers.statistics.ranges.keys()
        sites = [
            attrs.evolve(
                site,
                wanted=names,
                updating=not statistics.isdisjoint(site.node.reads()),
                shared=self._shared,
                memo=self._memos.setdefault(site.node.name, {}),
                model_memo=self.backend.memo,
            )
            for site, names in zip(sites, wanted, strict=True)
        ]
        if mode.tuned:
            sites = self.backend.tune(sites, outputs)
        sites = service(DeriveSites)(sites, outputs, join=mode.tuned)
        seeded = [at for at in mode.seeded if outputs[at] in needed]
        return Layout(sites, specs, inputs, self._shared, outputs, seeded)

    def _leaving_out(self, inputs: Mapping[str, Spec | None], zeroing: Collection[str]) -> Graph:
        """Return the graph, with what it takes to keep padding and ignored items from the rest."""
        graph, mode, statistics = self.graph, self.mode, self.buffers.statistics
        if not (mode.follows_masks and (zeroing or statistics or self._has_lengths)):
            return graph
        scored = [(node, at, [k for k in names if k in zeroing]) for node, at, names in mode.scored]
        return service(LeaveOut)(
            graph,
            lambda: infer(graph, inputs, self.dtype, training=mode.training)[1],
            scored or [("", value, []) for value in graph.outputs.values()],
            statistics,
            gradients=bool(mode.sources),
            stateful=mode.stateful,
        )

    def _refuse_huge_values(self, sites: Sequence[Site]) -> None:
        for site in sites:
            for spec in filter(None, (*site.inputs, *site.outputs)):
                size = spec.size * spec.dtype.itemsize
                if not fits(size, on_host=self.backend.xp is np):
                    raise too_large(f"{site.node}, with an array of shape {spec.shape},", size)

    def specs(self, arrays: Sequence[Any]) -> dict[str, Spec | None]:
        """Check arrays against the graph's inputs, and return their specs by name."""
        specs: dict[str, Spec | None] = {}
        free: dict[str, tuple[int, str]] = {}
        deciding = set(self.deciding)
        for position, (source, array) in enumerate(zip(self.graph.inputs, arrays, strict=True)):
            name, kind = source.name, "" if array is None else array.dtype.kind
            if array is None:
                specs[name] = None
                continue
            if source.shape is None:  # A target or weighting, which its loss will check.
                specs[name] = Spec(array.shape, {"f": self.dtype, "b": bool}.get(kind, "int64"))
                continue
            dtype = np.dtype(source.dtype or self.dtype)
            if kind not in {"f": "biuf", "b": "b"}.get(dtype.kind, "biu"):
                raise UsageError(
                    f"Input {name!r} expects {dtype}, but got {array.dtype}. Convert it."
                )
            pairs = list(zip(source.shape, array.shape, strict=False))
            if len(source.shape) != array.ndim or any(
                isinstance(a, int) and a != n for a, n in pairs
            ):
                raise UsageError(
                    f"Input {name!r} expects shape {source.shape}, but got {array.shape}."
                )
            for axis, size in pairs:
                if size == 0 and axis != 0:
                    raise UsageError(f"Input {name!r} is empty: it has shape {array.shape}.")
                if axis == "batch" and size != 1 and self.graph.one_at_a_time:
                    raise UsageError(
                        f"This model runs one sample at a time, but input {name!r} has {size}. "
                        "Give a tape or a stream one sample: predict and Trainer split batches."
                    )
                if isinstance(axis, str) and free.setdefault(axis, (size, name))[0] != size:
                    raise UsageError(
                        f"Axis {axis!r} has size {size} in input {name!r}, but "
                        f"{free[axis][0]} in {free[axis][1]!r}. They must agree."
                    )
            value = array.astype(dtype) if position in deciding else None
            specs[name] = Spec(array.shape, dtype, value)
        return specs

    def reseed(self, *seed: int) -> None:
        """Set the seed of the next pass's random numbers."""
        self.context.seed, self.context.generator = seed, None

    def results(self, binding: Binding) -> Any:
        """Return copies of the outputs: an array, or a dict if there are several."""
        arrays = [self.backend.download(output).copy() for output in binding.outputs]
        return arrays[0] if len(arrays) == 1 else dict(zip(self.graph.outputs, arrays, strict=True))
