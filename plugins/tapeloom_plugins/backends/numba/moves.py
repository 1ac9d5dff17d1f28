"""Composing *moves*: the layers that only transpose, cut, join, pad or pick elements.

Every element that a move reads gets a number, and the move's own code is run on the numbers. What
comes out says where each element comes from, however many moves it has been through. So only the
values that something else reads are ever made, each by one copy, and one that turns out to be its
source in the same order costs nothing.
"""

import collections
from collections.abc import Collection, Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Node
from tapeloom_plugins.backends.numba.kernels.base import is_single
from tapeloom_plugins.backends.numba.kernels.copying import ZEROS, Copy, Runs
from tapeloom_plugins.formulas.replacing import named_after
from tapeloom_plugins.layers.basic.joining import Concatenate
from tapeloom_plugins.layers.shapes.arranging import Expand, Identity, Transpose
from tapeloom_plugins.layers.shapes.cutting import Slice, Split
from tapeloom_plugins.layers.shapes.indexing import Gather, ScatterND
from tapeloom_plugins.layers.shapes.padding import Pad

_MOVES = (Concatenate, Expand, Gather, Pad, ScatterND, Slice, Split, Transpose)
_MOST_ELEMENTS = 1 << 19  # Larger moves wait for memory, so NumPy does them as fast.
_STEP_SAMPLE = 1024


def compose_moves(sites: list[tl.Site], outputs: Collection[str]) -> list[tl.Site]:
    """Return the sites, with the moves replaced by copies of the values that are read."""
    needed = {name for site in sites if site.wanted for name in (*site.wanted, *site.node.outputs)}
    moves = {site: _data(site) for site in sites if _is_move(site, needed)}
    if all(site.node.layer.is_view(site) for site in moves):
        return sites
    made = set(outputs)
    for site in reversed(sites):
        if site not in moves or (site.node.layer.is_view(site) and site.node.outputs[0] in made):
            made.update(site.node.reads())
    numbering = _Numbering(collections.Counter(name for data in moves.values() for name in data))
    places: list[list[tl.Site]] = [[] for _ in sites]
    # The values with the same sources are one node, so that their gradients need no adding up.
    groups: dict[tuple[str, ...], tuple[list[tl.Site], list[_Value]]] = {}
    for site, place in zip(sites, places, strict=True):
        if site not in moves:
            place.append(site)
        elif site.node.layer.is_view(site):
            if not numbering.view(site) or site.node.outputs[0] in made:
                place.append(site)
        else:
            for value in numbering.move(site, made):
                if value.is_its_source:
                    place.append(numbering.view_site(value, needed))
                else:
                    groups.setdefault(value.sources, (place, []))[1].append(value)
    for place, values in groups.values():
        place.append(numbering.copy_site(values, needed))
    return [site for place in places for site in place]


def _data(site: tl.Site) -> dict[str, tl.Spec]:
    """Return the inputs whose elements a site moves."""
    inputs = list(zip(site.node.inputs, site.inputs, strict=True))
    inputs = inputs[:1] if site.node.layer.is_view(site) else inputs
    return {name: spec for name, spec in inputs if name and spec.dtype.kind == "f"}


def _is_move(site: tl.Site, needed: set[str]) -> bool:
    layer = site.node.layer
    if not (type(layer) in _MOVES or layer.is_view(site)):
        return False
    specs = [spec for spec in (*site.inputs, *site.outputs) if spec]
    return (
        is_single(site)
        and site.outputs[0].dtype == np.float32
        and all(spec.dtype.kind == "f" or spec.value is not None for spec in specs)
        and max(spec.size for spec in specs) <= _MOST_ELEMENTS
        and not (isinstance(layer, Pad) and layer.value)
        and not (isinstance(layer, ScatterND) and layer.reduction)
        and site.wanted == needed & _data(site).keys()  # No gradient stops here.
    )


@attrs.frozen
class _Value:
    """An output of a move, as runs of the values that no move made."""

    name: str
    spec: tl.Spec
    node: Node
    sources: tuple[str, ...]
    runs: Runs
    is_its_source: bool


class _Numbering:
    """The numbers of the elements of each value that moves have yet to read. 0 stands for zero."""

    def __init__(self, readers: collections.Counter[str]) -> None:
        self._readers = readers
        self._numbers: dict[str, tl.Array] = {}
        self._sources: dict[str, tl.Spec] = {}
        self._firsts = [1]  # Each source's first number, and then the next free one.

    def _take(self, name: str, spec: tl.Spec) -> tl.Array:
        if name not in self._numbers:
            self._sources[name], first = spec, self._firsts[-1]
            self._numbers[name] = np.arange(first, first + spec.size).reshape(spec.shape)
            self._firsts.append(first + spec.size + 1)  # With a gap, so that no run crosses.
        self._readers[name] -= 1
        return self._numbers[name] if self._readers[name] else self._numbers.pop(name)

    def view(self, site: tl.Site) -> bool:
        """Pass numbers through a view, and return whether it is a view of a move's output."""
        source, output = str(site.node.inputs[0]), site.outputs[0]
        if source not in self._numbers or source in self._sources:
            return False
        numbers = self._take(source, site.inputs[0]).reshape(output.shape)
        if self._readers[site.node.outputs[0]]:
            self._numbers[site.node.outputs[0]] = numbers
        return True

    def move(self, site: tl.Site, made: Collection[str]) -> list[_Value]:
        """Pass numbers through a move, and return those of its outputs that must be `made`."""
        node, data = site.node, {name: self._take(name, s) for name, s in _data(site).items()}
        given = zip(node.inputs, site.inputs, strict=True)
        inputs = tuple(name and data.get(name, spec.value) for name, spec in given)
        outputs = tuple(np.empty(spec.shape, np.int64) for spec in site.outputs)
        call = tl.Call(np, site, inputs, outputs, input_gradients=(None,) * len(inputs))
        try:
            node.layer.prepare(call)[0]()
        except tl.UsageError as error:
            raise tl.UsageError(f"{node} {error}") from None
        values = []
        for name, spec, numbers in zip(node.outputs, site.outputs, outputs, strict=True):
            if self._readers[name]:
                self._numbers[name] = numbers
            if name in made:
                values.append(self._value(name, spec, node, numbers.reshape(-1)))
        return values

    def _value(self, name: str, spec: tl.Spec, node: Node, numbers: tl.Array) -> _Value:
        steps, is_zero = np.diff(numbers), numbers == 0
        sample, counts = np.unique(steps[:_STEP_SAMPLE], return_counts=True)
        step = int(sample[counts.argmax()]) if steps.size else 1
        follows = np.where(is_zero[1:] | is_zero[:-1], steps == 0, steps == step)
        if step != 1:  # A longer step may cross the gap between two sources.
            follows &= np.diff(np.searchsorted(self._firsts, numbers, "right")) == 0
        edges = np.concatenate([[0], np.flatnonzero(~follows) + 1, [numbers.size]])
        starts = numbers[edges[:-1]]
        owners = np.searchsorted(self._firsts, starts, "right") - 1
        used, names = np.unique(owners[owners != ZEROS]), list(self._sources)
        sources = tuple(names[at] for at in used)
        inputs = np.where(owners == ZEROS, ZEROS, np.searchsorted(used, owners))
        runs = Runs(step, inputs, starts - np.take(self._firsts, owners), np.diff(edges))
        is_whole = [self._sources[source].size for source in sources] == [spec.size]
        return _Value(name, spec, node, sources, runs, is_whole and step == len(starts) == 1)

    def _site(self, layer: tl.Layer, values: Sequence[_Value], needed: set[str]) -> tl.Site:
        sources, outputs = values[0].sources, tuple(value.name for value in values)
        return tl.Site(
            Node(values[-1].node.name, layer, sources, outputs),
            tuple(self._sources[name] for name in sources),
            tuple(value.spec for value in values),
            wanted=frozenset(needed.intersection(sources)),
        )

    def view_site(self, value: _Value, needed: set[str]) -> tl.Site:
        """Return the site of a value that is its source in the same order."""
        return self._site(Identity(), [value], needed)

    def copy_site(self, values: Sequence[_Value], needed: set[str]) -> tl.Site:
        """Return the site that makes values with the same sources."""
        sizes = [self._sources[name].size for name in values[0].sources]
        outputs, last = tuple(value.runs for value in values), values[-1].node.layer
        is_one_to_one = bool(needed.intersection(values[0].sources)) and _covers(outputs, sizes)
        return self._site(named_after(Copy, last)(last, 1, outputs, is_one_to_one), values, needed)


def _covers(outputs: Sequence[Runs], sizes: list[int]) -> bool:
    """Whether the runs read each element of inputs of these sizes exactly once."""
    if sum(runs.lengths[runs.inputs != ZEROS].sum() for runs in outputs) != sum(sizes):
        return False
    is_read, firsts = np.zeros(sum(sizes), bool), np.cumsum([0, *sizes])
    for runs in outputs:
        real = runs.inputs != ZEROS
        starts, lengths = (firsts[runs.inputs] + runs.starts)[real], runs.lengths[real]
        before = runs.step * (np.cumsum(lengths) - lengths)
        is_read[np.repeat(starts - before, lengths) + runs.step * np.arange(lengths.sum())] = True
    return bool(is_read.all())
