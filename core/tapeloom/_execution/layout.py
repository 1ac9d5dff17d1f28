"""Planning a pass: which gradients are needed, and where every buffer lives.

Time is counted in ticks. Inputs arrive at 0, site i runs forward at i + 1, outputs are read at
n + 1, site i runs backward at 2n + 1 - i, and input gradients are read at 2n + 2.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import attrs

from tapeloom._base.errors import UsageError
from tapeloom._execution.arena import Block, lay_out, live_peak
from tapeloom._graph.call import Site, Spec
from tapeloom._graph.node import Use

Home: TypeAlias = Block | tuple[str, str]
"""A block of the arena, or (table, name) for a parameter, its gradient or a constant."""


@attrs.frozen
class Slot:
    """A piece of memory, with the shape and dtype under which one layer sees it."""

    home: Home
    spec: Spec

    def touch(self, tick: int) -> "Slot":
        """Keep the memory alive at `tick`."""
        if isinstance(self.home, Block):
            self.home.touch(tick)
        return self


@attrs.frozen
class Merge:
    """A step that adds one use's gradient, `part`, to the value's whole gradient, `total`.

    Layers overwrite their gradients, so a value with several uses needs one of these for each.
    The `first` one copies instead of adding.
    """

    part: Slot
    total: Slot
    use: Use
    first: bool


@attrs.define
class Placement:
    """The buffers of one site. `unreached` are gradients of outputs that nothing uses: zeros."""

    site: Site
    scratch: dict[str, Slot] = attrs.Factory(dict)
    unreached: list[Slot] = attrs.Factory(list)
    output_gradients: list[Slot] = attrs.Factory(list)
    input_gradients: dict[int, Slot] = attrs.Factory(dict)
    parameter_gradients: dict[str, Slot] = attrs.Factory(dict)
    merges: list[Merge] = attrs.Factory(list)


def trace_gradients(
    sites: Sequence[Site],
    specs: Mapping[str, Spec],
    sources: Collection[str],
    outputs: Collection[str],
    stopped: Collection[str],
) -> tuple[list[Site], set[str]]:
    """Mark the gradients on a path from `sources` to `outputs`, and return their values' names."""

    def passing(site: Site) -> set[str]:
        name = site.node.name  # An inlined node is stopped with the one that it came from.
        is_stopped = name in stopped or name.partition(" > ")[0] in stopped
        return set() if is_stopped else site.node.differentiable_reads()

    varying = set(sources)
    for site in sites:
        if passing(site) & varying:
            varying.update(name for name in site.node.outputs if specs[name].dtype.kind == "f")
    needed, marked = varying.intersection(outputs), []
    for site in reversed(sites):
        if needed.intersection(site.node.outputs):
            if not site.node.layer.differentiable:
                raise UsageError(
                    f"{site.node} has no gradient, but what comes before it is being trained. "
                    "Freeze that, or stop the gradient at this node."
                )
            site = attrs.evolve(site, wanted=frozenset(passing(site) & varying))
            needed |= site.wanted
        marked.append(site)
    return marked[::-1], needed


class Layout:
    """The place of every value, gradient and scratch buffer of a pass."""

    def __init__(
        self, specs: Mapping[str, Spec], inputs: Collection[str], parameters: Collection[str]
    ) -> None:
        self._specs = specs
        self._blocks: list[Block] = []
        self._owners: dict[str, str] = {}  # A view shares its owner's memory and gradient.
        self.totals: dict[str, Home] = {}
        self._parameters = parameters
        self.values = {name: Slot(("parameters", name), specs[name]) for name in parameters}
        for name, spec in specs.items():
            if spec.value is not None:
                self.values[name] = Slot(("constants", name), spec)
            elif name in inputs:
                self.values[name] = self._new(spec, 0)
        self.placements: list[Placement] = []
        self.seeds: dict[int, Slot] = {}
        self.seed_merges: list[Merge] = []
        self.input_gradients: dict[str, Slot] = {}
        self.size = self.live_peak = 0

    def plan(
        self,
        sites: Sequence[Site],
        outputs: Sequence[str],
        seeded: Collection[int],
        inputs: Collection[str],
    ) -> None:
        """Place every buffer. Gradients flow from the outputs at the `seeded` positions."""
        for site in sites:
            self._place_forward(site)
        middle, seeded = len(self.placements) + 1, set(seeded)
        for position, name in enumerate(outputs):
            self.values[name].touch(middle)
            if position in seeded:
                self.seeds[position] = self._contribution(Use(name), middle, self.seed_merges)
        for tick, placement in enumerate(reversed(self.placements), middle + 1):
            if placement.site.wanted:
                self._place_backward(placement, tick)
        for name in inputs:
            if name in self.totals:
                total = Slot(self.totals[name], self._specs[name])
                self.input_gradients[name] = total.touch(2 * middle)
        self.size, self.live_peak = lay_out(self._blocks), live_peak(self._blocks)

    def describe_largest(self) -> str:
        """Say which value takes the most memory, for an error."""
        placed = {name: slot for name, slot in self.values.items() if isinstance(slot.home, Block)}
        name = max(placed, key=lambda name: placed[name].spec.size)
        return f"A pass whose largest value is {name!r}, of shape {placed[name].spec.shape},"

    def _new(self, spec: Spec, tick: int) -> Slot:
        self._blocks.append(Block(spec.size * spec.dtype.itemsize))
        return Slot(self._blocks[-1], spec).touch(tick)

    def _place_forward(self, site: Site) -> None:
        node, tick = site.node, len(self.placements) + 1
        if node.layer.is_view(site):
            source = str(node.inputs[0])
            self._owners[node.outputs[0]] = self._owners.get(source, source)
            self.values[node.outputs[0]] = Slot(self.values[source].home, site.outputs[0])
            return
        for name in node.reads():
            self.values[name].touch(tick)
        for name, spec in zip(node.outputs, site.outputs, strict=True):
            self.values[name] = self._new(spec, tick)
        self.placements.append(Placement(site))
        self._place_scratch(self.placements[-1], tick, "forward")

    def _place_scratch(self, placement: Placement, tick: int, phase: str) -> None:
        site = placement.site
        for name, request in site.node.layer.scratch(site).items():
            if request.lifetime == "saved" and name in placement.scratch:
                placement.scratch[name].touch(tick)
            elif request.lifetime in ("saved", phase):
                dtype = site.outputs[0].dtype if request.dtype is None else request.dtype
                placement.scratch[name] = self._new(Spec(request.shape, dtype), tick)

    def _place_backward(self, placement: Placement, tick: int) -> None:
        site, node = placement.site, placement.site.node
        self._place_scratch(placement, tick, "backward")
        read = [use.name for use in node.parameters.values()]
        read += node.reads() if "inputs" in node.layer.backward_reads else []
        read += node.outputs if "outputs" in node.layer.backward_reads else []
        for name in read:
            self.values[name].touch(tick)
        for name, spec in zip(node.outputs, site.outputs, strict=True):
            if name in self.totals:
                placement.output_gradients.append(Slot(self.totals[name], spec).touch(tick))
            else:
                placement.unreached.append(self._new(spec, tick))
                placement.output_gradients.append(placement.unreached[-1])
        for at, source in enumerate(node.inputs):
            if (
                source is not None
                and source in site.wanted
                and at not in node.layer.constant_inputs
            ):
                placement.input_gradients[at] = self._contribution(
                    Use(source), tick, placement.merges
                )
        for role, use in node.parameters.items():
            if use.name in site.wanted:
                placement.parameter_gradients[role] = self._contribution(
                    use, tick, placement.merges
                )

    def _contribution(self, use: Use, tick: int, merges: list[Merge]) -> Slot:
        """Return where one use of a value writes its gradient."""
        spec, owner = self._specs[use.name], self._owners.get(use.name, use.name)
        first = owner not in self.totals
        if first:
            is_parameter = owner in self._parameters
            self.totals[owner] = (
                ("gradients", owner) if is_parameter else self._new(spec, tick).home
            )
        total = Slot(self.totals[owner], spec).touch(tick)
        if first and not use.transposed and use.gradient_scale == 1:
            return total
        part = self._new(spec.with_shape(*spec.shape[:: -1 if use.transposed else 1]), tick)
        merges.append(Merge(part, total, use, first))
        return part
