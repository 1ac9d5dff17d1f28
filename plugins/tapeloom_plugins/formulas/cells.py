"""A forward-only cell, given a `step` and a `step_backward` that run its formula.

The formula's calls are prepared once, on fixed buffers. Each step copies its inputs in and its
results out, and keeps what the backward pass needs in `step.saved`, so any driver can run it.
"""

import math
from collections.abc import Mapping
from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.hoisting import Prelude, hoist
from tapeloom_plugins.formulas.replacing import Derived, named_after, overriding
from tapeloom_plugins.formulas.routines import ArrayRoutine, backward_of, in_turn

STEP_INPUTS = ("gates", "recurrent", "previous", "input")
"""The leaves of a step that differ from one step to the next."""


def with_gradients(step: Formula, cell: tl.Cell, site: tl.Site) -> Formula:
    """Return a traced step with the leaves marked whose gradients the site needs."""
    if not site.wanted:
        return step
    trained = {role for role, use in site.node.parameters.items() if use.name in site.wanted}
    roles = cell.step_parameters(site.inputs[0].shape[-1])
    wanted = [f"parameter {r}" for r in roles if any(r + way in trained for way in cell.directions)]
    wanted += ["gates", "previous", *["recurrent"] * ("recurrent" in step.leaves)]
    wanted += ["input"] * (site.node.inputs[0] in site.wanted and "input" in step.leaves)
    return attrs.evolve(step, wanted=tuple(wanted))


def direction_arrays(
    cell: tl.Cell, call: tl.Call, suffix: str, features: int
) -> dict[str, tl.Array]:
    """Return one direction's parameters and their gradients, as a step's formula names them."""
    arrays = {}
    for role in cell.step_parameters(features):
        arrays[f"parameter {role}"] = call.parameters[role + suffix]
        if role + suffix in call.parameter_gradients:
            arrays[gradient_name(f"parameter {role}")] = call.parameter_gradients[role + suffix]
    return arrays


def _by_block(gradients: Mapping[str, Expression]) -> dict[str, Expression]:
    """Cut each stack's gradient into its blocks, which saves joining them only to copy them."""
    results = {}
    for name, gradient in gradients.items():
        if name in map(gradient_name, STEP_INPUTS[:3]) and gradient.ndim:
            for block in range(gradient.shape[0]):
                part = operations.cut(gradient, 0, slice(block, block + 1))
                results[f"{name} {block}"] = operations.reshape(part, part.shape[1:])
        elif gradient.ndim or gradient.number is None:
            results[name] = gradient
    return results


class _Plan:
    """What both directions of a derived cell share."""

    def __init__(self, cell: tl.Cell, site: tl.Site, step: Formula, precision: Any) -> None:
        split = hoist(with_gradients(step, cell, site), STEP_INPUTS, keep_views=not site.wanted)
        self.body, self.precision = split.body, precision
        self.routine = ArrayRoutine(
            self.body, precision, backward=_by_block(backward_of(self.body))
        )
        self.preludes = {
            way: Prelude(split.prelude, precision, f"prelude{way}") for way in cell.directions
        }
        given = {*STEP_INPUTS, *split.prelude.outputs}
        self.sums = [name for name in self.body.wanted if name not in given]
        self.invariants = split.prelude.differentiated
        self.through_prelude = split.prelude.wanted
        self.block = site.inputs[0].shape[0], cell.units
        block_size = max(1, math.prod(self.block) * precision.itemsize)
        self.saved_blocks = -(-self.routine.sizes["saved"] // block_size)
        self.state_blocks = len(cell.states)

    def scratch(self) -> dict[str, tl.Scratch]:
        requests = self.routine.scratch()
        requests["derived saved"] = tl.Scratch((self.saved_blocks, *self.block))
        requests["next gradient"] = tl.Scratch((self.state_blocks, *self.block))
        for name in self.body.leaves.keys() & STEP_INPUTS:
            requests[f"step {name}"] = tl.Scratch(self.body.leaves[name].shape)
        for way, prelude in self.preludes.items():
            requests |= prelude.scratch()
            for name in self.sums:
                requests[f"sum{way} {name}"] = tl.Scratch(self.body.leaves[name].shape, "backward")
        return requests


class _Direction:
    """One direction of one call: its step, and the work before and after the loop over time."""

    def __init__(self, plan: _Plan, cell: tl.Cell, call: tl.Call, suffix: str) -> None:
        given = direction_arrays(cell, call, suffix, call.input.shape[-1])
        self.prelude, arrays = plan.preludes[suffix].bind(call, given)
        scratch = call.scratch
        self._record, self._next_gradient = scratch["derived saved"], scratch["next gradient"]
        used = [name for name in STEP_INPUTS if name in plan.body.leaves]
        self._inputs = {name: scratch[f"step {name}"] for name in used}
        self._read_again = {
            k: v for k, v in self._inputs.items() if plan.routine.reads_in_backward(k)
        }
        leaves = {name: arrays[name] for name in plan.body.leaves if name in arrays}
        seeds = {gradient_name(f"next {at}"): block for at, block in enumerate(self._next_gradient)}
        memory = scratch | {"derived saved": self._record.reshape(-1).view("uint8")}
        body = plan.routine.bind(call.xp, memory, leaves | self._inputs | seeds)
        self._forward, self._backward = in_turn(body.forward), in_turn(body.backward)

        def blocks(name: str) -> list[tl.Array]:
            return [array for key, array in body.results.items() if key.startswith(f"{name} ")]

        self._next = blocks("next")
        self._gates, self._recurrent, previous = (blocks(gradient_name(n)) for n in STEP_INPUTS[:3])
        self._previous = [
            (block, gradient)
            for block, gradient in enumerate(previous)
            if plan.routine.backward[f"{gradient_name('previous')} {block}"].number != 0
        ]
        self._input = body.results.get(gradient_name("input"))
        self._additive = cell.additive
        totals = {
            name: scratch[f"sum{suffix} {name}"]
            if name in plan.sums
            else arrays[gradient_name(name)]
            for name in plan.body.wanted
            if name not in STEP_INPUTS and gradient_name(name) in body.results
        }
        self._totals = [(totals[name], body.results[gradient_name(name)]) for name in totals]
        self._unfilled = [
            arrays[gradient_name(name)] for name in plan.invariants if name not in totals
        ]
        shares = [(name, total) for name, total in totals.items() if name in plan.sums]
        shares += [
            (name, self.prelude.results[gradient_name(name)]) for name in plan.through_prelude
        ]
        self._shares = [
            (given[gradient_name(name)], share)
            for name, share in shares
            if gradient_name(name) in given
        ]

    def step(self, step: tl.Step) -> None:
        for name, buffer in self._inputs.items():
            buffer[...] = getattr(step, name)
        self._forward()
        for block, array in enumerate(self._next):
            step.next[block] = array
        if len(self._record):
            step.saved[...] = self._record

    def step_backward(self, step: tl.Step) -> None:
        for name, buffer in self._read_again.items():
            buffer[...] = getattr(step, name)
        if len(self._record):
            self._record[...] = step.saved
        self._next_gradient[...] = step.next_gradient
        self._backward()
        _assign(step.gates_gradient, self._gates)
        if not self._additive:
            _assign(step.recurrent_gradient, self._recurrent)
        for block, gradient in self._previous:  # The other blocks are zeros already.
            step.previous_gradient[block] = gradient
        if self._input is not None and step.input_gradient is not None:
            step.input_gradient += self._input
        for total, part in self._totals:
            total += part

    def start_backward(self) -> None:
        for total in (*self._unfilled, *(total for total, _ in self._totals)):
            total.fill(0)

    def finish_backward(self) -> None:
        """Add the step's share of the parameters' gradients to the driver's."""
        in_turn(self.prelude.backward)()
        for gradient, share in self._shares:
            gradient += share


def _assign(stack: tl.Array, blocks: list[tl.Array]) -> None:
    for position, block in enumerate(blocks):
        stack[position] = block
    if not blocks:
        stack[...] = 0


def derived_cell(cell: tl.Cell, site: tl.Site, step: Formula, precision: Any) -> tl.Layer:
    """Return a cell that runs `step`, the formula from `trace_step`, on the call's array module."""
    plan = _Plan(cell, site, step, precision)

    def scratch(site: tl.Site) -> dict[str, tl.Scratch]:
        return overriding(cell, saved_blocks=plan.saved_blocks).scratch(site) | plan.scratch()

    def prepare(call: tl.Call) -> Passes:
        # A step does not say which direction it belongs to, but its parameters do.
        directions = {way: _Direction(plan, cell, call, way) for way in cell.directions}
        first = {k: call.parameters[k] for k in cell.step_parameters(call.input.shape[-1])}

        def direction(step: tl.Step) -> _Direction:
            others = (step.parameters[role] is not array for role, array in first.items())
            return directions["_reverse" if cell.bidirectional and any(others) else ""]

        forward, backward = overriding(
            cell,
            saved_blocks=plan.saved_blocks,
            step=lambda step: direction(step).step(step),
            step_backward=lambda step: direction(step).step_backward(step),
        ).prepare(call)
        each = directions.values()
        before, after = [way.start_backward for way in each], [way.finish_backward for way in each]
        preludes = [work for way in each for work in way.prelude.forward]
        return in_turn([*preludes, forward]), in_turn([*before, backward, *after])

    return named_after(Derived, cell)(cell, scratch, prepare, cell.constant_inputs)
