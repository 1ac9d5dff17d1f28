"""Backpropagation through time for any cell.

Only the recurrent product stays inside the loop over time: the input product and the weight
gradients are each one product over the whole sequence. Buffers are (block, time, batch, units),
so that a step's blocks are contiguous and a block's whole sequence is one matrix.
"""

import operator
from typing import Any

import tapeloom as tl
from tapeloom.extend import Driver, Passes
from tapeloom_plugins.formulas.contracts import checked_lengths
from tapeloom_plugins.layers.recurrent.depth import Depth

_STEPS_THAT_REPAY_A_COPY = 8  # BLAS is slower on a transposed weight than on a copy of it.


class BPTT(Driver):
    """The loop over time that runs a cell's step, forward and backward.

    It handles lengths, resets, both directions, carried state, noise and the weights' gradients.
    """

    options = ("resets", "adaptive_depth")

    def scratch(self, cell: tl.Cell, site: tl.Site) -> dict[str, tl.Scratch]:
        batch, time, features = site.inputs[0].shape
        apart = 0 if cell.additive else cell.recurrent_gates
        kept = time if site.wanted else 1  # Without a backward pass, one step's worth will do.

        def blocks(count: int, steps: int, lifetime: Any = "saved") -> tl.Scratch:
            return tl.Scratch((count, steps, batch, cell.units), lifetime)

        requests = {
            "inputs": tl.Scratch((time, batch, features)),
            "gates_gradient": blocks(cell.gates, time, "backward"),
            "recurrent_gradient": blocks(apart, time, "backward"),
            "state_gradients": blocks(2, len(cell.states), "backward"),
            "product": blocks(cell.recurrent_gates, 1),
        }
        if site.node.inputs[0] in site.wanted:
            requests["input_gradient"] = tl.Scratch((2, time, batch, features), "backward")
        if time >= _STEPS_THAT_REPAY_A_COPY:
            shape = cell.recurrent_gates, cell.units, cell.units
            requests["transposed"] = tl.Scratch(shape, "forward")
        if site.training and cell.noise:
            requests["noise"] = blocks(cell.gates, time, "forward")
        for suffix in cell.directions:
            requests["gates" + suffix] = blocks(cell.gates, time)
            requests["states" + suffix] = blocks(len(cell.states), time + 1)
            requests["recurrent" + suffix] = blocks(apart, kept)
            requests["saved" + suffix] = blocks(cell.saved_blocks, kept)
            if cell.by_role(site.inputs).resets is not None:
                requests["previous" + suffix] = blocks(len(cell.states), time)
        return requests

    def prepare(self, cell: tl.Cell, call: tl.Call) -> Passes:
        sweeps = [_Sweep(cell, call, index, suffix) for index, suffix in enumerate(cell.directions)]
        inputs = call.scratch["inputs"]
        on_host = getattr(call.xp, "on_host", operator.call)  # A GPU replays all the rest.

        def forward() -> None:
            on_host(lambda: checked_lengths(call))
            padding = find_padding(call)
            inputs[...] = call.input.transpose(1, 0, 2)
            if padding is not None:
                call.xp.copyto(inputs, 0, where=padding)
            for sweep in sweeps:
                sweep.forward(padding)

        def backward() -> None:
            padding = find_padding(call)
            if call.input_gradient is not None:
                call.scratch["input_gradient"][0].fill(0)
            for sweep in sweeps:
                sweep.backward(padding)
            if call.input_gradient is not None:
                if padding is not None:
                    call.xp.copyto(call.scratch["input_gradient"][0], 0, where=padding)
                call.input_gradient[...] = call.scratch["input_gradient"][0].transpose(1, 0, 2)

        return forward, backward


def find_padding(call: tl.Call) -> Any:
    """Return which steps of which rows are padding, as (time, batch, 1), or None."""
    lengths = call.inputs[1] if len(call.inputs) > 1 else None
    return (
        None
        if lengths is None
        else call.xp.arange(call.input.shape[1])[:, None, None] >= lengths[:, None]
    )


def find_resets(cell: tl.Cell, call: tl.Call, *, backward: bool) -> Any:
    """Return the steps before which a direction's state is reset, as (time, batch, 1), or None.

    A flag marks the first step of a sequence. Running backward, the sequence before it therefore
    starts one step earlier. Flags in the padding count for nothing.
    """
    flags = cell.by_role(call.inputs).resets
    if flags is None:
        return None
    resets = flags.T[..., None] != 0
    if (padding := find_padding(call)) is not None:
        resets &= ~padding
    return call.xp.concatenate([resets[1:], call.xp.zeros_like(resets[:1])]) if backward else resets


def _matrices(blocks: tl.Array) -> tl.Array:
    """See (..., time, batch, width) as (..., time·batch, width)."""
    *count, time, batch, width = blocks.shape
    return blocks.reshape(*count, time * batch, width)


class _Sweep:
    """One run of a cell over a batch of sequences, in one direction."""

    def __init__(self, cell: tl.Cell, call: tl.Call, index: int, suffix: str) -> None:
        self.cell, self.call, self.xp = cell, call, call.xp
        self.columns = slice(index * cell.units, (index + 1) * cell.units)
        self.depth = Depth(cell, call, suffix, self.columns)
        roles = list(cell.step_parameters(features := call.input.shape[2]))
        gradients = call.parameter_gradients
        self.weights = {role: call.parameters[role + suffix] for role in roles}
        self.gradients = {
            role: gradients[role + suffix] for role in roles if role + suffix in gradients
        }
        self.driven = {k: w for k, w in self.weights.items() if k in cell.gate_shapes(features)}
        self.gates, self.states, self.recurrent, self.saved = (
            call.scratch[name + suffix] for name in ("gates", "states", "recurrent", "saved")
        )
        # The state before and after step t lie side by side, whichever way time runs.
        time, backward = call.input.shape[1], cell.directions[suffix]
        self.times = range(time)[:: -1 if backward else 1]
        earlier, later = self.states[:, :-1], self.states[:, 1:]
        self.before, self.after = (later, earlier) if backward else (earlier, later)
        # A reset makes what a step starts from differ from what the step before it gave.
        self.previous = call.scratch.get("previous" + suffix, self.before)
        self.initial = [given[:, self.columns] for given in cell.by_role(call.inputs).initial_state]

    def _blocks(self, array: tl.Array) -> tl.Array:
        """See a weight as (gate, units, in)."""
        return array.reshape(self.cell.gates, self.cell.units, array.shape[1])

    def _recurrent_weight(self) -> tl.Array | None:
        weight = self.driven.get("weight_hh")
        return None if weight is None else self._blocks(weight)[: self.cell.recurrent_gates]

    def _point(self, step: tl.Step, time: int) -> None:
        kept = time if self.call.site.wanted else 0
        step.gates, step.previous, step.next = (
            self.gates[:, time],
            self.previous[:, time],
            self.after[:, time],
        )
        step.recurrent, step.saved = self.recurrent[:, kept], self.saved[:, kept]
        step.input = self.call.scratch["inputs"][time]

    def _new_step(self) -> tl.Step:
        step = tl.Step()
        step.xp, step.parameters, step.parameter_gradients = self.xp, self.weights, self.gradients
        return step

    def _project(self) -> Any:
        """Fill the gates with the terms that need no state. Return any bias still to be added."""
        cell, call, weights = self.cell, self.call, self.driven
        if "weight_ih" in weights:
            weight = self._blocks(weights["weight_ih"]).swapaxes(1, 2)
            self.xp.matmul(_matrices(call.scratch["inputs"]), weight, out=_matrices(self.gates))
        else:
            self.gates.fill(0)
        bias, left_over = weights.get("bias_ih"), None
        if "bias_hh" in weights and cell.additive:
            bias = weights["bias_hh"] if bias is None else bias + weights["bias_hh"]
        elif "bias_hh" in weights:
            left_over = weights["bias_hh"].reshape(cell.gates, 1, -1)[: cell.recurrent_gates]
        if bias is not None:
            self.gates += bias.reshape(cell.gates, 1, 1, -1)
        if (noise := call.scratch.get("noise")) is not None:
            call.random.standard_normal(noise.shape, dtype=noise.dtype, out=noise)
            noise *= cell.noise
            self.gates += noise
        return left_over

    def forward(self, padding: Any) -> None:
        cell, call, xp, step = self.cell, self.call, self.xp, self._new_step()
        count, additive, recurrent_bias = cell.recurrent_gates, cell.additive, self._project()
        product, weight = call.scratch["product"][:, 0], self._recurrent_weight()
        if weight is not None:
            weight = weight.swapaxes(1, 2)
            if "transposed" in call.scratch:
                xp.copyto(call.scratch["transposed"], weight)
                weight = call.scratch["transposed"]
        initial = list(call.state.values()) or self.initial
        for block in range(len(cell.states)):
            self.before[block, self.times[0]] = initial[block] if initial else 0

        resets = find_resets(cell, call, backward=self.times.step < 0)
        restart = xp.stack(self.initial) if self.initial and resets is not None else 0
        for time in self.times:
            self._point(step, time)
            if resets is not None:
                step.previous[...] = xp.where(resets[time], restart, self.before[:, time])
            if weight is None:
                step.recurrent[...] = 0 if recurrent_bias is None else recurrent_bias
            elif additive:
                sums = step.gates[:count]
                sums += xp.matmul(step.previous[0], weight, out=product)
            else:
                xp.matmul(step.previous[0], weight, out=step.recurrent)
                if recurrent_bias is not None:
                    step.recurrent += recurrent_bias
            cell.step(step)
            if padding is not None:
                xp.copyto(step.next, step.previous, where=padding[time])

        self.depth.keep()
        final, output = self.after[:, self.times[-1]], call.output[..., self.columns]
        output[...] = self.after[0].swapaxes(0, 1) if cell.return_sequences else final[0]
        if padding is not None and cell.return_sequences:
            xp.copyto(output.swapaxes(0, 1), 0, where=padding)
        for block, target in enumerate(call.outputs[1:]):
            target[:, self.columns] = final[block]
        for block, target in enumerate(call.next_state.values()):
            target[...] = final[block]

    def backward(self, padding: Any) -> None:
        cell, call, xp, step = self.cell, self.call, self.xp, self._new_step()
        count, scratch = cell.recurrent_gates, call.scratch
        gates_gradient = scratch["gates_gradient"]
        product_gradient = (
            gates_gradient[:count] if cell.additive else scratch["recurrent_gradient"]
        )
        product, weight = scratch["product"][:, 0], self._recurrent_weight()
        direct = scratch["input_gradient"][0] if call.input_gradient is not None else None
        for gradient in self.gradients.values():
            gradient.fill(0)
        carry, spare = scratch["state_gradients"]
        carry.fill(0)
        for block, gradient in enumerate(call.output_gradients[1:]):
            carry[block] = gradient[:, self.columns]
        errors = call.output_gradient[..., self.columns]
        if not cell.return_sequences:
            carry[0] += errors
        limit, skipped = self.depth.limit(), 0
        resets = find_resets(cell, call, backward=self.times.step < 0)
        restart_gradient = None if resets is None else xp.zeros_like(carry)

        for done, time in enumerate(reversed(self.times)):
            self._point(step, time)
            if len(self.times) - done <= limit.quiet and (xp.abs(carry) < limit.threshold).all():
                skipped = len(self.times) - done
                rest = slice(time, None) if self.times.step < 0 else slice(time + 1)
                gates_gradient[:, rest], product_gradient[:, rest], carry[...] = 0, 0, 0
                break
            passing = None if padding is None else xp.where(padding[time], carry, 0)
            if cell.return_sequences:
                carry[0] += errors[:, time]
            if padding is not None:
                xp.copyto(carry, 0, where=padding[time])
            spare.fill(0)
            step.next_gradient, step.previous_gradient = carry, spare
            step.gates_gradient, step.recurrent_gradient = (
                gates_gradient[:, time],
                product_gradient[:, time],
            )
            step.input_gradient = None if direct is None else direct[time]
            cell.step_backward(step)
            if weight is not None:
                xp.matmul(step.recurrent_gradient, weight, out=product)
                spare[0] += product[0] if count == 1 else product.sum(axis=0)
            if passing is not None:
                spare += passing
            if resets is not None:
                restart_gradient += xp.where(resets[time], spare, 0)
                xp.copyto(spare, 0, where=resets[time])
            carry, spare = spare, carry

        self.depth.adapt(limit, skipped, carry)
        for block, target in enumerate(cell.by_role(call.input_gradients).initial_state):
            if target is not None:
                target[:, self.columns] = 0 if call.state else carry[block]
                if restart_gradient is not None:
                    target[:, self.columns] += restart_gradient[block]
        self._weight_gradients(_matrices(gates_gradient), _matrices(product_gradient))

    def _weight_gradients(self, gates_gradient: tl.Array, product_gradient: tl.Array) -> None:
        xp, scratch = self.xp, self.call.scratch
        added = gates_gradient if self.cell.additive else product_gradient
        trained, inputs = self.driven.keys() & self.gradients, _matrices(scratch["inputs"])
        for role, errors, source in (
            # The gates of an observation that the step skips have a gradient of 0, which stays 0.
            ("weight_ih", gates_gradient, xp.where(xp.isfinite(inputs), inputs, 0)),
            ("weight_hh", product_gradient, _matrices(self.previous[0])),
        ):
            if role in trained:
                total = self._blocks(self.gradients[role])[: len(errors)]
                total += xp.matmul(errors.swapaxes(1, 2), source, out=xp.empty_like(total))
        ones = xp.ones(gates_gradient.shape[1], gates_gradient.dtype)  # BLAS beats a plain sum.
        for role, errors in (("bias_ih", gates_gradient), ("bias_hh", added)):
            if role in trained:
                sums = xp.matmul(ones, errors, out=xp.empty(errors.shape[::2], errors.dtype))
                self.gradients[role][: sums.size] += sums.reshape(-1)
        if self.call.input_gradient is not None and "weight_ih" in self.driven:
            total, part = _matrices(scratch["input_gradient"])
            for errors, weight in zip(
                gates_gradient, self._blocks(self.weights["weight_ih"]), strict=True
            ):
                total += xp.matmul(errors, weight, out=part)
