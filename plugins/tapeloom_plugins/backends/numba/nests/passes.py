"""The formula of one row, and the machine code of its two passes."""

import functools
from collections.abc import Mapping

import attrs

from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.nests.independence import keeps_rows_apart, terms_of
from tapeloom_plugins.backends.numba.nests.rows import RowFunction
from tapeloom_plugins.formulas import scans
from tapeloom_plugins.formulas.expressions import (
    DType,
    Expression,
    constant,
    dependents,
    in_order,
    leaf,
    substitute,
)
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.operations import broadcast
from tapeloom_plugins.formulas.routines import backward_of
from tapeloom_plugins.formulas.specialising import specialise
from tapeloom_plugins.formulas.through_time import can_keep


@attrs.frozen(eq=False)
class RowFormula:
    """The formula of one row.

    Attributes:
        draws: The random numbers, for all rows, that some of its leaves stand for.
        by_row: The leaves that differ from row to row.
        summed: The outputs, such as a loss, to which each row adds its share.
        batch: The free number of rows, if it is the formula of several at once.
    """

    formula: Formula
    draws: Mapping[str, Expression]
    by_row: frozenset[str]
    summed: frozenset[str] = frozenset()
    batch: sizes.Size | None = None


@functools.lru_cache(256)
def one_row(
    formula: Formula, batch: sizes.Size | None, *, together: bool = False
) -> RowFormula | None:
    """Return the formula of one row, or None if rows meet. With no `batch`, all is one row."""
    found = [x for x in in_order(formula.outputs.values()) if x.operation == "random"]
    draws = {f"draw {at}": x for at, x in enumerate(sorted(found, key=lambda x: x.setting.order))}
    outputs = substitute(formula.outputs, {x: leaf(k, x.shape, x.dtype) for k, x in draws.items()})
    formula = attrs.evolve(formula, outputs=outputs)
    if batch is None:
        return RowFormula(formula, draws, frozenset([*formula.leaves, *formula.wanted]))
    by_row = {k: x for k, x in formula.leaves.items() if batch in sizes.free_axes(x.shape)}
    summed = {k: terms_of(x, batch) for k, x in outputs.items() if batch not in x.shape[:1]}
    apart = [term for k, x in outputs.items() for term in summed.get(k, [x]) or ()]
    if any(x.shape[0] != batch for x in by_row.values()) or None in summed.values():
        return None
    if not keeps_rows_apart(apart, batch):
        return None
    if together:
        return RowFormula(formula, draws, frozenset(by_row), frozenset(summed), batch)
    formula = attrs.evolve(formula, outputs=specialise(outputs, {batch: 1}))
    return RowFormula(formula, draws, frozenset(by_row), frozenset(summed))


class CompiledPasses:
    """A row's two passes. The first keeps what is costly, unless the second `repeats` it all.

    If a formula `is_loss`, the gradient that it is given is one number. The first pass then finds
    the gradients too, while its rows are in cache, and they only remain to be scaled.

    Attributes:
        saved: What is kept for each row, by the name of its array.
        unscaled: The leaves whose gradients the first pass finds.
        unused: The gradients that are wanted of leaves which nothing reads.
    """

    def __init__(
        self, row: RowFormula, precision: DType, lanes: int, *, repeats: bool, is_loss: bool
    ) -> None:
        formula, self.row, self.precision, self.lanes = row.formula, row, precision, lanes
        used = tuple(name for name in formula.wanted if name in formula.leaves)
        self.unused = [gradient_name(name) for name in formula.wanted if name not in used]
        gradients = backward_of(attrs.evolve(formula, wanted=used))
        summed = [gradient_name(name) for name in used if name not in row.by_row]
        self.saved = {} if repeats or is_loss else _worth_keeping(row, list(gradients.values()))
        self.unscaled, self.backward = used if is_loss else (), None
        function = functools.partial(
            RowFunction, precision=precision, lanes=lanes, packed=self.saved, batch=row.batch
        )
        if is_loss:
            (loss,) = formula.differentiated
            seed = leaf(gradient_name(loss), (2,), formula.outputs[loss].dtype)
            gradients = substitute(gradients, {seed: broadcast(constant(1.0, seed.dtype), (2,))})
            outputs, summed = {**formula.outputs, **gradients}, [*row.summed, *summed]
            self.forward = function(outputs, row.by_row, summed=summed)
            return
        self.forward = function({**formula.outputs, **self.saved}, row.by_row, summed=row.summed)
        kept = {x: leaf(name, x.shape, x.dtype) for name, x in self.saved.items()}
        by_row = [*row.by_row, *(gradient_name(k) for k in formula.outputs if k not in row.summed)]
        if used:
            self.backward = function(substitute(gradients, kept), by_row, summed=summed)


def _worth_keeping(row: RowFormula, gradients: scans.Several) -> dict[str, Expression]:
    """Return the results of the forward pass's scans and reductions that `gradients` read."""
    forward = set(in_order(row.formula.outputs.values()))
    moving = dependents(gradients, lambda x: x.operation == "leaf" and x.setting in row.by_row)
    costly = {x for x in moving if x.operation in scans.RESULTS and x.operands[0] in forward}
    reduced = (x for x in moving & forward if x.operation in ("matmul", "sum", "max"))
    costly |= set(filter(functools.partial(can_keep, backward=in_order(gradients)), reduced))
    read = [*gradients, *(x for node in in_order(gradients, costly) for x in node.operands)]
    return {
        f"saved {at}": x for at, x in enumerate(filter(costly.__contains__, dict.fromkeys(read)))
    }


compiled_passes = functools.lru_cache(256)(CompiledPasses)
