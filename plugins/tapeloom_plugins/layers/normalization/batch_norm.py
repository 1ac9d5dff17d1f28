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

    A second input, booleans that broadcast against x, says which elements the batch's mean and
    variance are of. A trainer supplies it from its masks, its weights of 0 and any `lengths`.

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

    def output(self, x: tl.Spec, counted: tl.Spec | None = None) -> tl.Spec:
        checked_axes(x, self.axis)
        if counted and (counted.dtype.kind != "b" or counted.ndim != x.ndim):
            raise tl.UsageError(f"expects booleans with the axes of {x.shape}, but got {counted}.")
        return x

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return (self.axis,)

    def parameters(self, x: tl.Spec, counted: tl.Spec | None = None) -> dict[str, tl.Parameter]:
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
        mean, variance = parameters["running_mean"], parameters["running_var"]
        count, counted = scratch["count"], self._counted(call)

        def kept(array: Any) -> Any:
            return array if counted is None else xp.where(counted, array, 0)

        def of_batch(sums: tl.Array, divisor: tl.Array, otherwise: tl.Array) -> tl.Array:
            mean = sums / xp.maximum(divisor, 1).astype(sums.dtype)
            return xp.where(count > 1, mean.astype(y.dtype), otherwise)  # type: ignore[no-any-return]

        count.fill(0)
        if call.updates:
            totals = xp.empty(x.shape[1] + 1, "float64")
            totals[:-1] = kept(x).sum(axis=(0, 2))
            totals[-1] = x.shape[0] * x.shape[2] if counted is None else counted.sum()
            call.sum_across_ranks(totals)
            count[...] = totals[-1]
            mean = of_batch(totals[:-1], count, mean)
        scratch["mean"][...] = mean
        xp.subtract(x, mean[:, None], out=y)
        if call.updates:
            squares = xp.einsum("ncp,ncp->c", centred := kept(y), centred)
            call.sum_across_ranks(squares)
            tracked = of_batch(squares, count - (not self.biased_variance), variance)
            variance = of_batch(squares, count, variance)
            for role, update in call.updates.items():
                batch, running = mean if role == "running_mean" else tracked, parameters[role]
                update[...] = running - self.momentum * (running - batch)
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
            if (counted := self._counted(call)) is not None:  # The others move no statistic.
                xp.copyto(work, error, where=~counted)
            error = work
        xp.multiply(error, scale[:, None], out=work)

    def _counted(self, call: tl.Call) -> Any:
        """Return the second input as (before, 1, after), or None."""
        if len(call.inputs) < 2 or call.inputs[1] is None:
            return None
        shape = list(call.site.inputs[0].shape)
        shape[self.axis] = 1
        in_any_channel = call.inputs[1].any(axis=self.axis, keepdims=True)
        return self._blocks(call.xp.broadcast_to(in_any_channel, shape))

    def _scale(self, call: tl.Call) -> Any:
        return call.scratch["reciprocal"] * call.parameters.get("weight", 1.0)

    def _blocks(self, array: Any) -> Any:
        """View an array as (before, channels, after)."""
        return array.reshape(math.prod(array.shape[: self.axis]), array.shape[self.axis], -1)
