"""Batch normalisation, with any activation and max pooling that follow it."""

import math
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.programs import Work, in_turn
from tapeloom_plugins.backends.numba.blocks.walks import walk
from tapeloom_plugins.backends.numba.kernels.base import activate
from tapeloom_plugins.backends.numba.kernels.normalising import (
    FACTORS,
    SMALLEST_PLANE,
    Normalising,
    normalised,
)
from tapeloom_plugins.layers.normalization import batch_norm


def _gradient(
    function: tl.Activation, by_batch: bool, x: Row, error: Row, gradient: Row, factors: Row
) -> None:
    centred, _, slope = normalised(function, x, factors)
    _, scale, _, mean_error, mean_moment = factors.scalars(FACTORS)
    direct = error[0] * slope
    gradient[0] = scale * (direct - mean_error - centred * mean_moment if by_batch else direct)


def _scale(epsilon: float, variance: Any, weight: Any) -> Any:
    return weight / np.sqrt(variance + epsilon)


def _predicted(function: tl.Activation, x: Any, mean: Any, scale: Any, bias: Any) -> Any:
    return activate(function, (x - mean) * scale + bias)[0]


def _is_predicting(site: tl.Site) -> bool:
    return not site.wanted and not site.updating


@attrs.frozen(eq=False)
class BatchNorm(Normalising[batch_norm.BatchNorm]):
    """The batch norm kernel."""

    def accepts(self, site: tl.Site) -> bool:
        if _is_predicting(site):
            return True
        shape, uses = site.inputs[0].shape, site.node.parameters
        trained = any(uses[role].name in site.wanted for role in ("running_mean", "running_var"))
        has_planes = self.original.axis == 1 and math.prod(shape[2:]) >= SMALLEST_PLANE
        return has_planes and not trained and not any(site.inputs[1:])

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        channels = site.parameters["running_var"].shape
        if _is_predicting(site):
            return {"scale": tl.Scratch(channels, "forward")}
        own = {"factors": tl.Scratch((*channels, FACTORS)), "reciprocal": tl.Scratch(channels)}
        return super().scratch(site) | own

    def _predicting(self, call: tl.Call) -> Work:
        """Return the pass with the running statistics, on any axis."""
        x, parameters, threads = call.input, call.parameters, self.threads
        one, shape = np.ones(1, np.float32), (-1, *[1] * len(x.shape[self.original.axis :][1:]))
        scale, bias = call.scratch["scale"], parameters.get("bias", 0 * one)
        given = parameters["running_var"], parameters.get("weight", one)
        by_channel = [each.reshape(shape) for each in (parameters["running_mean"], scale, bias)]
        return in_turn(
            walk(scale, _scale, given, self.original.epsilon, threads=1)
            + walk(call.output, _predicted, [x, *by_channel], self.function, threads=threads)
        )

    def prepare(self, call: tl.Call) -> Passes:
        if _is_predicting(call.site):
            return self._predicting(call), in_turn([])
        x, parameters, scratch, function = call.input, call.parameters, call.scratch, self.function
        factors, reciprocal, means = scratch["factors"], scratch["reciprocal"], scratch["means"]
        plane, momentum = x[0, 0].size, self.original.momentum
        measure, normalise = self._forward_passes(call)

        # The shared sums are those of the layer itself, because other parts of the batch may have
        # planes of another size, or too small for this kernel.
        count = 0.0

        def forward() -> None:
            nonlocal count
            mean, variance = parameters["running_mean"], parameters["running_var"]
            if call.updates:
                measure()
                totals = plane * np.append(means[..., 0].sum(axis=0, dtype=float), len(x))
                call.sum_across_ranks(totals)
                mean, count = totals[:-1] / totals[-1], totals[-1]
                squares = plane * (means[..., 1] + (means[..., 0] - mean) ** 2).sum(axis=0)
                call.sum_across_ranks(squares := squares.astype(x.dtype))
                variance = squares / count
                tracked = variance * (1 if self.original.biased_variance else count / (count - 1))
                for role, update in call.updates.items():
                    batch = mean if role == "running_mean" else tracked
                    update[:] = parameters[role] + momentum * (batch - parameters[role])
            reciprocal[:] = 1 / np.sqrt(variance + self.original.epsilon)
            factors[:, 0], factors[:, 1] = mean, reciprocal * parameters.get("weight", 1)
            factors[:, 2] = parameters.get("bias", 0)
            normalise()

        if not call.site.wanted:
            return forward, forward
        error, gradient = call.output_gradient, call.input_gradient
        moments, spread = self._error_pass(call), None
        if gradient is not None:
            formula = compiled(_gradient, function, bool(call.updates))
            spread = self._pass(call, formula, error=error, result=gradient)

        def backward() -> None:
            if call.updates or call.parameter_gradients:
                moments()
                bias, weight = plane * means.sum(axis=0, dtype=float).T
                sums = np.array([bias, weight * reciprocal], x.dtype)
                for role, target in call.parameter_gradients.items():
                    target[:] = sums[0] if role == "bias" else sums[1]
            if spread is not None:
                if call.updates:
                    call.sum_across_ranks(sums)
                    factors[:, 3], factors[:, 4] = sums[0] / count, sums[1] * reciprocal / count
                spread()

        return forward, backward
