"""Planning a pass: which gradients are needed, and where every buffer lives.

Time is counted in ticks. Inputs arrive at 0, site i runs forward at i + 1, outputs are read at
n + 1, site i runs backward at 2n + 1 - i, and input gradients are read at 2n + 2.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import attrs

from tapeloom._base.errors import UsageError
from tapeloom._execution.arena import Block, lay_out
from tapeloom._graph.call import Scratch, Site, Spec
from tapeloom._graph.node import Use

Home: TypeAlias = Block | tuple[str, str]
"""A block of the arena, or (table, name) for a parameter, its gradient or a constant."""


@attrs.define
class Slot:
    """A piece of memory, with the shape and dtype under which one layer sees it."""

    home: Home
    spec: Spec

    def touch(self, tick: int) -> "Slot":
        """Keep the memory alive until `tick`. Planning goes forward in time."""
        if isinstance(self.home, Block):
            self.home.last = tick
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


@attrs.define(eq=False)
class Placement:
    """The buffers of one site, besides its values."""

    site: Site
    requests: dict[str, Scratch]
    scratch: dict[str, Slot] = attrs.Factory(dict)
    output_gradients: list[Slot] = attrs.Factory(list)
    input_gradients: dict[int, Slot] = attrs.Factory(dict)
    parameter_gradients: dict[str, Slot] = attrs.Factory(dict)


def trace_gradients(
    sites: Sequence[Site],
    sources: Collection[str],
    outputs: Collection[str],
    stopped: Collection[str],
) -> tuple[list[frozenset[str]], set[str]]:
    """Return the values on a path from `sources` to `outputs`: those each site reads, and all."""
    varying, wanted = set(sources), []
    for site in sites:
        name = site.node.name  # An inlined node is stopped with the one that it came from.
        is_stopped = name in stopped or name.partition(" > ")[0] in stopped
        wanted.append(frozenset(() if is_stopped else site.node.differentiable_reads() & varying))
        if wanted[-1]:
            made = zip(site.node.outputs, site.outputs, strict=True)
            varying.update([value for value, spec in made if spec.dtype.kind == "f"])
    needed = varying.intersection(outputs)
    for at, site in reversed(list(enumerate(sites))):
        if needed.isdisjoint(site.node.outputs):
            wanted[at] = frozenset()
        elif not site.node.layer.differentiable:
            raise UsageError(
                f"{site.node} has no gradient, but what comes before it is being trained. "
                "Freeze that, or stop the gradient at this node."
            )
        needed |= wanted[at]
    return wanted, needed


class Layout:
    """The place of every value, gradient and scratch buffer of a pass.

    Gradients flow from the `outputs` at the `seeded` positions. The other outputs outlast them.

    Attributes:
        backward: The backward pass in order: sites, merges, and gradients that are set to zero.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        specs: Mapping[str, Spec],
        inputs: Collection[str],
        parameters: Collection[str],
        outputs: Sequence[str],
        seeded: Sequence[int],
    ) -> None:
        self._specs, self._parameters = specs, parameters
        self._owners: dict[str, str] = {}  # A view shares its owner's memory and gradient.
        self.blocks: list[Block] = []
        self.totals: dict[str, Home] = {}
        self.placements: list[Placement] = []
        self.backward: list[Placement | Merge | Slot] = []
        self.values: dict[str, Slot] = {}
        for name, spec in specs.items():
            if spec.value is not None:
                self.values[name] = Slot(("constants", name), spec)
            elif name in inputs:
                self.values[name] = self._new(spec, 0)
            elif name in parameters:
                self.values[name] = Slot(("parameters", name), spec)
        for site in sites:
            self._place_forward(site)
        middle = len(self.placements) + 1
        for name in outputs:
            self.values[name].touch(middle)
        self.seeds = {at: self._contribution(Use(outputs[at]), middle) for at in seeded}
        for tick, placement in enumerate(reversed(self.placements), middle + 1):
            if placement.site.wanted:
                self._place_backward(placement, tick)
        self.input_gradients = {
            name: Slot(self.totals[name], specs[name]).touch(2 * middle)
            for name in inputs
            if name in self.totals
        }
        for at, name in enumerate(outputs):
            if at not in self.seeds:
                self.values[name].touch(2 * middle)
        self.size = lay_out(self.blocks)

    def describe_largest(self) -> str:
        """Say which value takes the most memory, for an error."""
        placed = {name: slot for name, slot in self.values.items() if isinstance(slot.home, Block)}
        name = max(placed, key=lambda name: placed[name].spec.size)
        return f"A pass whose largest value is {name!r}, of shape {placed[name].spec.shape},"

    def _new(self, spec: Spec, tick: int) -> Slot:
        self.blocks.append(Block(spec.size * spec.dtype.itemsize, tick, tick))
        return Slot(self.blocks[-1], spec)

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
        self.placements.append(Placement(site, node.layer.scratch(site)))
        self._place_scratch(self.placements[-1], tick, "forward")

    def _place_scratch(self, placement: Placement, tick: int, phase: str) -> None:
        site = placement.site
        for name, request in placement.requests.items():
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
                gradient = Slot(self.totals[name], spec).touch(tick)
            else:  # Nothing uses this output.
                self.backward.append(gradient := self._new(spec, tick))
            placement.output_gradients.append(gradient)
        self.backward.append(placement)
        for at, source in enumerate(node.inputs):
            if source and source in site.wanted and at not in node.layer.constant_inputs:
                placement.input_gradients[at] = self._contribution(Use(source), tick)
        for role, use in node.parameters.items():
            if use.name in site.wanted:
                placement.parameter_gradients[role] = self._contribution(use, tick)

    def _contribution(self, use: Use, tick: int) -> Slot:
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
        self.backward.append(Merge(part, total, use, first))
        return part
