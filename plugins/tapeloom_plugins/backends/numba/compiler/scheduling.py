"""Gathering the stores of a pass into the fewest loops.

A loop must end where a sum over the row is needed, and a stage must end where a product is. Each
line is computed once, in the first loop that needs it, and passes through memory to later ones.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from tapeloom_plugins.backends.numba.compiler.lines import Place, Product, Store
from tapeloom_plugins.formulas.expressions import Expression, in_order, substitute

WORK = "work"
"""The buffer in which each row keeps what passes from one stage to another."""
SPARE = "spare"
"""The buffer for what passes between the loops of one stage. A thread's rows all use the same."""
_ALIGNMENT = 16


class _Time(NamedTuple):
    """When a line can be computed: after so many products, and then so many sums over the row."""

    stage: int
    round: int


@attrs.frozen
class Loop:
    """Stores that are done together. Each writes `width` floats, or one number."""

    width: int
    stores: tuple[Store, ...]


@attrs.frozen
class Stage:
    """Loops that are run for every row, and the products that follow them."""

    loops: tuple[Loop, ...]
    products: tuple[Product, ...]


class Memory:
    """The places of a pass's buffers.

    Attributes:
        homes: Where each buffer begins that is only a part of another.
        sizes: The floats in use in a row of each buffer that places are taken from.
    """

    def __init__(self, homes: Mapping[str, Place], shared: Mapping[str, str]) -> None:
        self.homes, self._shared = dict(homes), shared
        self.sizes = collections.defaultdict[str, int](int)
        for home in homes.values():
            self.sizes[home.buffer] = max(self.sizes[home.buffer], home.end)

    def take(self, buffer: str, width: int) -> Place:
        """Return an unused place. One for a vector starts on a cache line."""
        alignment = _ALIGNMENT if width > 1 else 1
        place = Place(buffer, -(-self.sizes[buffer] // alignment) * alignment, width)
        self.sizes[buffer] = place.end
        return place

    def resolve(self, place: Place) -> Place:
        """Return a place in terms of the buffer that really holds it."""
        home = self.homes.get(place.buffer)
        return place if home is None else home.part(place.offset, place.width)

    def clash(self, store: Place, read: Place) -> bool:
        """Whether a store may overwrite what is read, even in one loop if they are not aligned."""
        return self.resolve(store).overlaps(self.as_written(read))

    def as_written(self, read: Place) -> Place:
        """Return a place in terms of the buffer through which it may be overwritten."""
        read = self.resolve(read)
        return attrs.evolve(read, buffer=self._shared.get(read.buffer, read.buffer))


@attrs.define(eq=False)
class _Draft:
    """A loop in the making.

    Attributes:
        results: The reductions that it does, and the lines that it computes for later loops.
        borrowed: Where it reads the lines that earlier loops have computed.
    """

    stage: int
    width: int
    stores: list[Store] = attrs.Factory(list)
    results: list[Expression] = attrs.Factory(list)
    borrowed: dict[Expression, None] = attrs.Factory(dict)
    reads: list[Expression] = attrs.Factory(list)


def schedule(stores: Sequence[Store], products: Sequence[Product], memory: Memory) -> list[Stage]:
    """Return the stages that do `stores` and `products`. A product that adds comes last of all."""
    leading = [product for product in products if not product.adds]
    times, stages = _times([store.value for store in stores], leading)
    # A product may read an input where it lies, so nothing is overwritten before the first ones.
    earliest = _Time(int(bool(leading)), 0)
    timed = [(max(times[store.value], earliest), store) for store in stores]
    timed += [(times[store.value], store) for product in leading for store in product.stores]
    drafts: dict[tuple[_Time, int], _Draft] = {}

    def draft(time: _Time, width: int) -> _Draft:
        return drafts.setdefault((time, width), _Draft(time.stage, width))

    for time, store in timed:
        draft(time, store.target.width).stores.append(store)
    for node in times:
        if node.operation in ("sum", "max"):
            draft(times[node.operands[0]], node.operands[0].size).results.append(node)
    ordered = [drafts[key] for key in sorted(drafts, key=lambda key: (key[0], -key[1]))]
    loops = _finished(_protect_reads(_share_lines(ordered), memory), memory)
    last = max([0, *loops, *stages.values()])
    return [
        Stage(
            tuple(loops.get(stage, ())),
            tuple(
                attrs.evolve(p, source=memory.resolve(p.source), target=memory.resolve(p.target))
                for p in products
                if stages.get(p.target.buffer if not p.adds else "", last) == stage
            ),
        )
        for stage in range(last + 1)
    ]


def _times(
    roots: Sequence[Expression], products: Sequence[Product]
) -> tuple[dict[Expression, _Time], dict[str, int]]:
    """Return the earliest time of each line, and the stage of each product by its target."""
    times: dict[Expression, _Time] = {}
    stages: dict[str, int] = {}

    def visit(lines: Sequence[Expression]) -> _Time:
        for node in in_order(lines, times):
            time = max((times[operand] for operand in node.operands), default=_Time(0, 0))
            if node.operation == "leaf" and node.setting.buffer in stages:
                time = _Time(stages[node.setting.buffer] + 1, 0)
            times[node] = time._replace(round=time.round + (node.operation in ("sum", "max")))
        return max((times[line] for line in lines), default=_Time(0, 0))

    for product in products:
        stages[product.target.buffer] = visit([store.value for store in product.stores]).stage
    visit(roots)
    return times, stages


def _share_lines(drafts: list[_Draft]) -> list[_Draft]:
    """Compute each line in the first loop that needs it, and let later loops borrow it."""
    makers: dict[Expression, _Draft] = {}
    for draft in drafts:
        roots = [*(store.value for store in draft.stores), *draft.results]
        nodes = in_order(roots, makers)
        used = (*roots, *(operand for node in nodes for operand in node.operands))
        draft.borrowed = dict.fromkeys(node for node in used if node in makers)
        for node in draft.borrowed:
            if node not in makers[node].results:
                makers[node].results.append(node)
        draft.reads = [node for node in nodes if node.operation == "leaf"]
        makers.update((node, draft) for node in nodes if node.operands)
    return drafts


def _protect_reads(drafts: list[_Draft], memory: Memory) -> list[_Draft]:
    """Copy aside, just in time, whatever a store would overwrite while it is still needed."""
    protected = []
    for number, draft in enumerate(drafts):
        endangered: dict[Expression, None] = {}
        for reader in drafts[number:]:
            for read in reader.reads:
                for target in (store.target for store in draft.stores):
                    aligned = memory.resolve(target) == memory.as_written(read.setting)
                    harmless = reader is draft and (aligned or 1 in (target.width, read.size))
                    if not harmless and memory.clash(target, read.setting):
                        endangered[read] = None
        for width in dict.fromkeys(read.size for read in endangered):
            protected.append(
                _Draft(draft.stage, width, results=[r for r in endangered if r.size == width])
            )
        for reader in drafts[number:] if endangered else ():
            reader.borrowed |= dict.fromkeys(read for read in reader.reads if read in endangered)
            reader.reads = [read for read in reader.reads if read not in endangered]
        protected.append(draft)
    return protected


def _finished(drafts: list[_Draft], memory: Memory) -> dict[int, list[Loop]]:
    """Give every borrowed line a place, and return the loops by stage, on real buffers only."""
    places: dict[Expression, Place] = {}
    loops = collections.defaultdict[int, list[Loop]](list)
    for draft in drafts:
        for node in draft.results:
            lasting = any(node in other.borrowed for other in drafts if other.stage > draft.stage)
            places[node] = memory.take(WORK if lasting else SPARE, node.size)
        stores = draft.stores + [Store(places[node], node) for node in draft.results]
        values = {str(number): store.value for number, store in enumerate(stores)}
        leaves = [
            node for node in in_order(values.values(), draft.borrowed) if node.operation == "leaf"
        ]
        replacements = {node: memory.resolve(node.setting).line for node in leaves}
        replacements |= {node: places[node].line for node in draft.borrowed}
        new = zip(stores, substitute(values, replacements).values(), strict=True)
        done = (Store(memory.resolve(store.target), value, store.adds) for store, value in new)
        loops[draft.stage].append(Loop(draft.width, tuple(done)))
    return loops
