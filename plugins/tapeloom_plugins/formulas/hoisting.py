"""Taking what stays the same from row to row, or from step to step, out of a formula."""

from collections.abc import Collection, Mapping

import attrs
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.derivatives import varying_with
from tapeloom_plugins.formulas.expressions import (
    FLOAT,
    Expression,
    dependents,
    held_as,
    in_order,
    leaf,
    substitute,
)
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.routines import ArrayRoutine, Prepared, keeps_order


@attrs.frozen
class Hoisted:
    """A formula in two parts.

    Attributes:
        prelude: The part that is computed once. Its outputs are the invariants.
        body: The rest, which has a leaf for each invariant.
    """

    prelude: Formula
    body: Formula


def hoist(formula: Formula, varying: Collection[str], *, keep_views: bool) -> Hoisted:
    """Split off all that does not depend on the leaves `varying`. Every invariant holds floats.

    With `keep_views`, the body takes its own views of a leaf or an invariant, which saves
    copying it: contiguous ones, and for a product strided ones too.
    """
    roots = formula.outputs.values()
    moving = dependents(roots, lambda node: node.operation == "leaf" and node.setting in varying)
    edge = [_beneath_views(root, keep_views, strided=False) for root in roots if root not in moving]
    edge += [
        _beneath_views(operand, keep_views, strided=node.operation == "matmul")
        for node in in_order(roots)
        for operand in node.operands
        if node in moving and operand not in moving
    ]
    wanted = [formula.leaves[name] for name in formula.wanted if name in formula.leaves]
    trained = varying_with(roots, wanted)
    invariants: dict[str, Expression] = {}
    replacements: dict[Expression, Expression] = {}
    for node in edge:
        is_given = node.operation == "leaf" and node.kind == "f"
        if node.number is None and not is_given and node not in replacements:
            name = f"invariant {len(invariants)}"
            invariants[name] = operations.cast(node, FLOAT) if node.kind == "b" else node
            replacements[node] = operations.cast(
                leaf(name, node.shape, invariants[name].dtype), node.dtype
            )
    differentiated = tuple(name for name, node in invariants.items() if node in trained)
    prelude = attrs.evolve(formula, outputs=invariants, differentiated=differentiated)
    body = attrs.evolve(formula, outputs=substitute(formula.outputs, replacements))
    through = [name for name in formula.wanted if name in prelude.leaves and differentiated]
    direct = [name for name in formula.wanted if name in varying or name in body.leaves]
    return Hoisted(
        attrs.evolve(prelude, wanted=tuple(through)),
        attrs.evolve(body, wanted=(*direct, *differentiated)),
    )


def _beneath_views(node: Expression, keep_views: bool, *, strided: bool) -> Expression:
    """Return what the prelude must give, for the body to get `node` as a view of it."""
    node = operations.unbroadcast(node)
    while keep_views and strided and node.operation in ("slice", "transpose"):
        node = node.operands[0]
    while keep_views and node.operation in ("slice", "reshape") and keeps_order(node):
        node = node.operands[0]
    return operations.unbroadcast(node)


class Prelude:
    """The runner of a prelude, with buffers for the invariants and their gradients.

    Its backward pass leaves its share of the leaves' gradients in buffers of its own, for the
    caller to add to the body's share.
    """

    def __init__(self, formula: Formula, precision: DTypeLike, name: str) -> None:
        self._formula, self._name, self._precision = formula, name, precision
        self._routine = ArrayRoutine(formula, precision, name)

    def _requests(self) -> dict[str, tl.Scratch]:
        formula, requests = self._formula, {}
        for name, node in formula.outputs.items():
            requests[name] = tl.Scratch(node.shape, dtype=held_as(node.dtype, self._precision))
        for name in (*formula.differentiated, *formula.wanted):
            shape = (formula.outputs.get(name) or formula.leaves[name]).shape
            requests[gradient_name(name)] = tl.Scratch(shape, "backward", self._precision)
        return requests

    def scratch(self) -> dict[str, tl.Scratch]:
        """Ask for working memory, unless there is nothing to do."""
        own = {f"{self._name} {name}": request for name, request in self._requests().items()}
        return own and own | self._routine.scratch()

    def bind(
        self, call: tl.Call, arrays: Mapping[str, tl.Array]
    ) -> tuple[Prepared, dict[str, tl.Array]]:
        """Return its calls, and the body's arrays: `arrays`, the invariants and their gradients."""
        own = {name: call.scratch[f"{self._name} {name}"] for name in self._requests()}
        prepared = self._routine.bind(call.xp, call.scratch, {**arrays, **own}, call)
        return prepared, {**own, **arrays}
