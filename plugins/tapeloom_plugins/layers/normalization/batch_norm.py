"""Batch normalisation (Ioffe and Szegedy, 2015)."""

import math
from typing import Any

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.normalization.axes import checked_axes


@attrs.frozen(kw_only=True)
class BatchNorm(tl.Layer):
    """y = weight·(x − mean) / √(variance + epsilon) + bias, for each channel.

    Training uses the batch's mean and variance, and moves the running ones towards them. The
    running ones are used, and left alone, in prediction, when the layer is frozen, and when a
    batch has only one value a channel.

    Attributes:
        momentum: running = (1 − momentum)·running + momentum·batch, as in PyTorch.
        axis: Where the channels are. Use -1 for (batch, time, features).
        affine: Whether there are a weight and a bias.
        biased_variance: Track the variance that divides by n, as Keras and ONNX do, not n − 1.
    """

    momentum: tl.NonNegative[float] = 0.1
    epsilon: tl.NonNegative[float] = 1e-5
    axis: int = 1
    affine: bool = True
    biased_variance: bool = False

    backward_reads = ("inputs",)

    def check(self) -> None:
        if self.momentum > 1:
            raise tl.UsageError(
                f"BatchNorm's momentum must be from 0 to 1, but got {self.momentum}."
            )

    def output(self, x: tl.Spec) -> tl.Spec:
        checked_axes(x, self.axis)
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        shape = (x.shape[self.axis],)
        learned = {"weight": tl.Parameter(shape, 1.0), "bias": tl.Parameter(shape)}
        return (learned if self.affine else {}) | {
            "running_mean": tl.Parameter(shape, statistic=True),
            "running_var": tl.Parameter(shape, 1.0, statistic=True),
        }

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        shape = site.outputs[0].shape
        scratch = {
            "mean": tl.Scratch((shape[self.axis],)),
            "reciprocal": tl.Scratch((shape[self.axis],)),
            "count": tl.Scratch((1,), dtype="float64"),
        }
        if site.node.inputs[0] not in site.wanted:  # Otherwise the input's gradient has room.
            scratch["centred"] = tl.Scratch(shape, "backward")
        return scratch

    def forward(self, call: tl.Call) -> None:
        xp, parameters, scratch = call.xp, call.parameters, call.scratch
        x, y = self._blocks(call.input), self._blocks(call.output)
        mean, variance, count = parameters["running_mean"], parameters["running_var"], 0.0
        if call.updates:
            totals = xp.empty(x.shape[1] + 1, "float64")
            totals[:-1], totals[-1] = x.sum(axis=(0, 2)), x.shape[0] * x.shape[2]
            call.sum_across_ranks(totals)
            count = float(totals[-1])
        scratch["count"].fill(count)
        scratch["mean"][...] = totals[:-1] / count if count > 1 else mean
        xp.subtract(x, scratch["mean"][:, None], out=y)
        for role, update in call.updates.items():
            update[...] = parameters[role]
        if count > 1:
            squares = xp.einsum("ncp,ncp->c", y, y)
            call.sum_across_ranks(squares)
            variance = squares / count
            tracked = variance if self.biased_variance else squares / (count - 1)
            for role, batch in (("running_mean", scratch["mean"]), ("running_var", tracked)):
                if role in call.updates:
                    call.updates[role] += self.momentum * (batch - parameters[role])
        scratch["reciprocal"][...] = 1 / xp.sqrt(variance + self.epsilon)
        y *= self._scale(call)[:, None]
        if self.affine:
            y += parameters["bias"][:, None]

    def backward(self, call: tl.Call) -> None:
        xp, scratch, gradients = call.xp, call.scratch, call.parameter_gradients
        error, scale = self._blocks(call.output_gradient), self._scale(call)
        work = self._blocks(scratch.get("centred", call.input_gradient))
        reciprocal, count = scratch["reciprocal"], float(scratch["count"][0])
        if gradients or count > 1:
            xp.subtract(self._blocks(call.input), scratch["mean"][:, None], out=work)
            sums = xp.stack([error.sum(axis=(0, 2)), xp.einsum("ncp,ncp->c", error, work)])
            sums[1] *= reciprocal
            # Not summed across ranks here, because the trainer does that for all parameters.
            found = {"bias": sums[0], "weight": sums[1]}
            if count <= 1:
                found["running_mean"] = -scale * sums[0]
                found["running_var"] = -0.5 * scale * reciprocal * sums[1]
            for role, gradient in gradients.items():
                gradient[...] = found.get(role, 0)
        if call.input_gradient is None:
            return
        if count > 1:
            call.sum_across_ranks(sums)
            work *= (sums[1] * reciprocal / -count)[:, None]
            work += error
            work -= (sums[0] / count)[:, None]
            error = work
        xp.multiply(error, scale[:, None], out=work)

    def _scale(self, call: tl.Call) -> Any:
        return call.scratch["reciprocal"] * call.parameters.get("weight", 1.0)

    def _blocks(self, array: Any) -> Any:
        """View an array as (before, channels, after)."""
        return array.reshape(math.prod(array.shape[: self.axis]), array.shape[self.axis], -1)
