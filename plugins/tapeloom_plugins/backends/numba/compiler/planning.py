"""Planning a formula's forward and backward pass over one row.

Each row has a *record*, which lasts from the forward pass to the backward pass. It holds the saved
lines and, once the backward pass has been, the two factors of each weight matrix's gradient. One
product over all the records then gives that gradient. The gradients of shared vectors are added up
row by row, in each thread's *sums*.
"""

import functools
from collections.abc import Mapping, Sequence

import attrs

from tapeloom_plugins.backends.numba.compiler.lines import (
    Matrix,
    Place,
    Product,
    Store,
    added_up,
)
from tapeloom_plugins.backends.numba.compiler.lowering import Lowering
from tapeloom_plugins.backends.numba.compiler.machine_code import Code, compile_loops
from tapeloom_plugins.backends.numba.compiler.saving import lines_to_save
from tapeloom_plugins.backends.numba.compiler.scheduling import SPARE, WORK, Memory, schedule
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.derivatives import gradients, varying_with
from tapeloom_plugins.formulas.expressions import FLOAT, Expression, in_order, substitute
from tapeloom_plugins.formulas.formula import Formula, gradient_name

RECORD, SUMS = "record", "sums"


@attrs.frozen
class RowInput:
    """A leaf that differs from row to row.

    Attributes:
        name: The leaf's name, and that of its buffer.
        axes: The axes that count rows.
        width: The floats in one row.
        lasts: Whether the backward pass can still read it.
        adds: Whether its gradient is added to the buffer's contents.
        added_to: The name of a shared vector that the caller has added to it, which then has the
            sum of its rows' gradients.
    """

    name: str
    axes: tuple[int, ...]
    width: int
    lasts: bool = True
    adds: bool = False
    added_to: str | None = None


@attrs.frozen
class Rows:
    """How a formula's arrays are cut into rows.

    Attributes:
        count: The number of rows.
        inputs: The leaves that differ from row to row.
        grain: Lines are cut at multiples of this.
        homes: Pairs of a buffer's name and its place, if it is part of the work or the record.
        in_record: The name of an input that may lie at the start of the record.
    """

    count: int
    inputs: tuple[RowInput, ...]
    grain: int = 2**31
    homes: tuple[tuple[str, Place], ...] = ()
    in_record: str = ""


@attrs.frozen
class Pass:
    """The steps of a pass, in order, and the floats that it needs in `WORK` and `SPARE`."""

    steps: tuple[Code | Product, ...]
    work_size: int
    spare_size: int


@attrs.frozen
class MatrixGradient:
    """The gradient of `matrix` is the sum over all records of sourceᵀ · error."""

    matrix: Matrix
    source: Place
    error: Place


@attrs.frozen
class VectorGradient:
    """The gradient of a shared buffer's `target` gets what is added up at `total` in the sums."""

    target: Place
    total: Place


@attrs.frozen
class Plan:
    """A compiled formula."""

    forward: Pass
    backward: Pass
    record_size: int
    sums_size: int
    matrices: tuple[MatrixGradient, ...]
    vectors: tuple[VectorGradient, ...]


@functools.lru_cache(128)
def plan(formula: Formula, rows: Rows) -> Plan:
    """Compile a formula. Raise `UncompilableError` if its rows are not independent."""
    return _Planner(formula, rows).plan()


class _Planner:
    def __init__(self, formula: Formula, rows: Rows) -> None:
        self.formula, self.rows = formula, rows
        self.inputs = {each.name: each for each in rows.inputs}
        row_axes = {each.name: each.axes for each in rows.inputs}
        lowered = Lowering(formula.outputs, row_axes, rows.count, rows.grain)
        self.outputs, self.products = lowered.stores, lowered.products
        self.forward = [store for stores in self.outputs.values() for store in stores]
        self.backward: list[Store] = []
        self.back_products: list[Product] = []
        self.errors: dict[Product, list[Store]] = {}  # The gradients of the products' results.
        self.vectors: list[VectorGradient] = []
        self.matrices: list[MatrixGradient] = []
        self.seeds: set[str] = (
            set()
        )  # The buffers of the gradients that the backward pass is given.
        self.memory = Memory(dict(rows.homes), {})  # For the record and the sums.

    def plan(self) -> Plan:
        if self.formula.wanted:
            self._differentiate()
            self._record()
        products = [self._in_place(product) for product in self.products]
        return Plan(
            self._compile(self.forward, products),
            self._compile(self.backward, self.back_products),
            self.memory.sizes[RECORD],
            self.memory.sizes[SUMS],
            tuple(self.matrices),
            tuple(self.vectors),
        )

    def _in_place(self, product: Product) -> Product:
        """Let a product read its source where it lies, if that is a part of one input."""
        first = product.stores[0].value
        if first.operation != "leaf" or first.setting.buffer not in self.inputs:
            return product
        source = first.setting.part(0, product.source.width)
        plain = all(
            s.value is source.part(s.target.offset, s.target.width).line for s in product.stores
        )
        if plain and source.buffer != self.rows.in_record:
            return attrs.evolve(product, source=source, stores=())
        return product

    def _differentiate(self) -> None:
        """List the backward pass's stores and products."""
        wanted = set(self.formula.wanted)

        def seed(store: Store) -> tuple[Expression, Expression]:
            place = attrs.evolve(store.target, buffer=gradient_name(store.target.buffer))
            return operations.broadcast(
                operations.cast(store.value, FLOAT), (place.width,)
            ), place.line

        def wanted_leaves(stores: Sequence[Store]) -> list[Expression]:
            nodes = in_order(store.value for store in stores)
            return [n for n in nodes if n.operation == "leaf" and n.setting.buffer in wanted]

        seeded = [store for name in self.formula.differentiated for store in self.outputs[name]]
        passing = []  # The products through which a gradient passes to their source.
        for product in self.products:
            values = [store.value for store in product.stores]
            if not varying_with(values, wanted_leaves(product.stores)).isdisjoint(values):
                passing.append(product)
                seeded += self._in_place(product).stores
            if product in passing or product.matrix.buffer in wanted:
                wanted.add(product.target.buffer)
        leaves = wanted_leaves(seeded)
        found: dict[str, list[Store]] = {name: [] for name in sorted(wanted)}
        seeds = list(map(seed, seeded))
        self.seeds = {line.setting.buffer for _, line in seeds}
        results = gradients(seeds, leaves, finite=self.formula.finite)
        for leaf, gradient in zip(leaves, results, strict=True):
            target = attrs.evolve(leaf.setting, buffer=gradient_name(leaf.setting.buffer))
            found[leaf.setting.buffer].append(Store(target, operations.unbroadcast(gradient)))

        for product in reversed(self.products):
            if (name := product.target.buffer) in wanted:
                error = attrs.evolve(product.target, buffer=gradient_name(name))
                stores = self.errors[product] = added_up(found.pop(name), error)
                if product in passing:
                    self._add_back_product(product, error, stores)
        for name, stores in found.items():
            if (row_input := self.inputs.get(name)) is None:
                self._add_up_over_rows(name, added_up(stores))
                continue
            stores = added_up(stores, Place(gradient_name(name), 0, row_input.width))
            self.backward += [attrs.evolve(store, adds=row_input.adds) for store in stores]
            if row_input.added_to is not None:
                self._add_up_over_rows(row_input.added_to, stores)

    def _add_back_product(self, product: Product, error: Place, stores: list[Store]) -> None:
        placed = self._in_place(product)
        target = attrs.evolve(placed.source, buffer=gradient_name(placed.source.buffer))
        adds = not placed.stores
        self.back_products.append(
            Product(error, product.matrix.transposed, target, tuple(stores), adds)
        )

    def _add_up_over_rows(self, buffer: str, stores: Sequence[Store]) -> None:
        """Add the gradient of a shared vector to the sums, unless the same line is there."""
        for store in stores:
            totals = {
                (s.value, s.target.width): s.target
                for s in self.backward
                if s.target.buffer == SUMS
            }
            if (total := totals.get((store.value, store.target.width))) is None:
                total = self.memory.take(SUMS, store.target.width)
                self.backward.append(Store(total, store.value, adds=True))
            self.vectors.append(VectorGradient(attrs.evolve(store.target, buffer=buffer), total))

    def _record(self) -> None:
        """Lay out the record. The backward pass writes its gradients over the saved lines."""
        trained = [
            product for product in self.errors if product.matrix.buffer in self.formula.wanted
        ]
        errors = {product: self._recorded_error(product) for product in trained}
        sources = {store.value: None for product in trained for store in product.stores}
        saved = self._saved_lines(sources)
        layout = Memory({}, {})
        places = {
            line: layout.take(RECORD, line.size) for line in sorted(saved, key=lambda n: -n.size)
        }
        self.memory.sizes[RECORD] = max(self.memory.sizes[RECORD], layout.sizes[RECORD])
        self.forward += [Store(place, line) for line, place in places.items()]
        recorded: dict[tuple[Expression, ...], Place] = {}
        for product in trained:
            lines = tuple(store.value for store in product.stores)
            if lines not in recorded or recorded[lines].width != product.source.width:
                recorded[lines] = self.memory.take(RECORD, product.source.width)
                for store in product.stores:
                    target = recorded[lines].part(store.target.offset, store.target.width)
                    self.forward.append(Store(target, store.value))
                    places[store.value] = target.part(0, store.value.size)
            first = 0
            for error in errors[product]:
                matrix = product.matrix.some_columns(first, error.width)
                self.matrices.append(MatrixGradient(matrix, recorded[lines], error))
                first += error.width
        reading = {
            line: place.line for line, place in places.items() if line.operation != "constant"
        }
        self.backward = _substituted(self.backward, reading)
        self.back_products = [
            attrs.evolve(product, stores=tuple(_substituted(product.stores, reading)))
            for product in self.back_products
        ]

    def _recorded_error(self, product: Product) -> list[Place]:
        """Put the gradient of a product's result in the record, and return its runs there."""
        runs: list[Place] = []
        for store in self.errors[product]:
            present = (
                self.memory.resolve(s.target) for s in self.backward if s.value is store.value
            )
            width = store.target.width
            place = next((p for p in present if p.buffer == RECORD and p.width == width), None)
            if place is None:
                place = Place(RECORD, self.memory.sizes[RECORD], width)
                self.memory.sizes[RECORD] = place.end
                self.backward.append(Store(place, store.value))
            if runs and runs[-1].end == place.offset:
                runs[-1] = runs[-1].part(0, runs[-1].width + width)
            else:
                runs.append(place)
        return runs

    def _saved_lines(self, sources: Mapping[Expression, None]) -> list[Expression]:
        forward = [s.value for s in self.forward + [s for p in self.products for s in p.stores]]
        backward = [
            s.value for s in self.backward + [s for p in self.back_products for s in p.stores]
        ]
        fleeting = {product.target.buffer for product in self.products}
        fleeting |= {each.name for each in self.rows.inputs if not each.lasts}
        leaves = [node for node in in_order(backward) if node.operation == "leaf"]
        given = {n for n in leaves if n.setting.buffer in self.seeds}
        lasting = {n for n in leaves if n not in given and n.setting.buffer not in fleeting}
        return lines_to_save(forward, backward, given.__contains__, lasting | sources.keys())

    def _compile(self, stores: list[Store], products: list[Product]) -> Pass:
        memory = Memory(dict(self.rows.homes), {self.rows.in_record: RECORD})
        stores = list(stores)
        for product in products:
            for place, is_own in (
                (product.source, product.stores),
                (product.target, not product.adds),
            ):
                if is_own:
                    memory.homes[place.buffer] = memory.take(WORK, place.width)
            stores += product.stores if product.adds else ()
        shared = frozenset(self.formula.leaves.keys() - self.inputs.keys()) | {SPARE, SUMS}
        steps: list[Code | Product] = []
        for stage in schedule(stores, products, memory):
            steps += (
                [compile_loops(stage.loops, shared, self.rows.in_record)] if stage.loops else []
            )
            steps += stage.products
        return Pass(tuple(steps), memory.sizes[WORK], memory.sizes[SPARE])


def _substituted(
    stores: Sequence[Store], replacements: Mapping[Expression, Expression]
) -> list[Store]:
    values = substitute({str(at): store.value for at, store in enumerate(stores)}, replacements)
    return [attrs.evolve(s, value=value) for s, value in zip(stores, values.values(), strict=True)]
