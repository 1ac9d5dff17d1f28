"""Compiling a cell's traced step, with its state and gates where a sweep keeps them."""

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.compiler.binding import split
from tapeloom_plugins.backends.numba.compiler.lines import Place, UncompilableError
from tapeloom_plugins.backends.numba.compiler.planning import RECORD, Plan, RowInput, Rows, plan
from tapeloom_plugins.backends.numba.compiler.scheduling import WORK
from tapeloom_plugins.formulas.cells import STEP_INPUTS, with_gradients
from tapeloom_plugins.formulas.expressions import Expression, in_order
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.hoisting import Hoisted, Prelude
from tapeloom_plugins.formulas.sites import formula_for
from tapeloom_plugins.formulas.tracing import with_recurrent_product

_MOST_JOINS = 6


@attrs.frozen
class CompiledCell:
    """A cell's step as machine code.

    Attributes:
        halves: What depends on the parameters alone, and the rest.
        preludes: The runner of the former for each direction, by its suffix.
        plan: The latter, compiled.
        features: The width of the cell's input.
    """

    halves: Hoisted
    preludes: dict[str, Prelude]
    plan: Plan
    features: int

    @property
    def reads_input(self) -> bool:
        """Whether the step reads its input itself, and not only through the gates."""
        return "input" in self.halves.body.leaves


def _finds_gaps(node: Expression) -> bool:
    """Whether an expression is `isnan`, `isinf` or `isfinite`."""
    if node.kind != "b" or len(node.operands) != 2:
        return False
    return node.operands[0] is node.operands[1] or any(x.number == np.inf for x in node.operands)


def suits_units_in_lanes(site: tl.Site) -> bool:
    """Whether a cell is built on its gates, and seldom joins parts. Each join cuts its rows up."""
    if (step := formula_for(site)) is None:
        return False
    joins = [x for x in in_order(step.outputs.values()) if x.operation == "concatenate"]
    return len(joins) <= _MOST_JOINS and not step.leaves.keys().isdisjoint({"gates", "recurrent"})


def compile_cell(cell: tl.Cell, site: tl.Site, step: Formula) -> CompiledCell:
    """Compile `step`, the formula from `trace_step`."""
    (batch, _, features), units, blocks = site.inputs[0].shape, cell.units, len(cell.states)
    if "gates" not in step.leaves or "weight_ih" not in cell.step_parameters(features):
        raise UncompilableError("it takes no product of its input")
    if any(map(_finds_gaps, in_order(step.outputs.values()))):
        raise UncompilableError("it skips NaN, which the product for weight_ih's gradient cannot")
    step = with_gradients(with_recurrent_product(cell, step, features), cell, site)
    outputs = {**step.outputs, "output": step.outputs["next 0"]}
    halves = split(attrs.evolve(step, outputs=outputs, differentiated=tuple(outputs)), STEP_INPUTS)
    bias = "parameter bias_ih" if "parameter bias_ih" in step.wanted else None
    inputs = (
        RowInput("gates", (1,), cell.gates * units, lasts=False, added_to=bias),
        RowInput("previous", (1,), blocks * units, lasts=False),
        RowInput("input", (0,), features, adds=True),
    )
    homes = {f"next {block}": Place(WORK, block * units, units) for block in range(blocks)}
    homes["previous"] = Place(WORK, 0, blocks * units)
    homes |= {gradient_name(name): place for name, place in homes.items()}
    homes[gradient_name("gates")] = Place(RECORD, 0, cell.gates * units)
    rows = Rows(batch, inputs, grain=units, homes=tuple(homes.items()), in_record="gates")
    preludes = {
        way: Prelude(halves.prelude, np.float32, f"prelude{way}") for way in cell.directions
    }
    return CompiledCell(halves, preludes, plan(halves.body, rows), features)
