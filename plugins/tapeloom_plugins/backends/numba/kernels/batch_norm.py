"""Batch normalisation, with any activation and max pooling that follow it."""

import math
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import Row, apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, write
from tapeloom_plugins.backends.numba.blocks.programs import Work, at_once, in_turn, kernel
from tapeloom_plugins.backends.numba.blocks.rows import element
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.blocks.walks import walk
from tapeloom_plugins.backends.numba.kernels import pooling
from tapeloom_plugins.backends.numba.kernels.base import Kernel, activate
from tapeloom_plugins.layers.normalization import batch_norm

_SMALLEST_PLANE = 16
_FACTORS = 5  # For each channel: mean, scale, bias, and the two corrections to the gradient.


def _squares(x: Row, other: Row, result: Row, factors: Row, plane_mean: Row) -> Any:
    return np.square(x[0] - plane_mean.scalars(1)[0])


def _normalised(function: tl.Activation, x: Row, factors: Row) -> tuple[Any, Any, Any]:
    mean, scale, bias = factors.scalars(3)
    centred = x[0] - mean
    return centred, *activate(function, centred * scale + bias)


def _output(function: tl.Activation, x: Row, other: Row, y: Row, factors: Row) -> None:
    y[0] = _normalised(function, x, factors)[1]


def _error(
    function: tl.Activation, moment: int, x: Row, error: Row, result: Row, factors: Row
) -> Any:
    centred, _, slope = _normalised(function, x, factors)
    return error[0] * slope * centred**moment


def _gradient(
    function: tl.Activation, by_batch: bool, x: Row, error: Row, gradient: Row, factors: Row
) -> None:
    centred, _, slope = _normalised(function, x, factors)
    _, scale, _, mean_error, mean_moment = factors.scalars(_FACTORS)
    direct = error[0] * slope
    gradient[0] = scale * (direct - mean_error - centred * mean_moment if by_batch else direct)


def _scale(epsilon: float, variance: Any, weight: Any) -> Any:
    return weight / np.sqrt(variance + epsilon)


def _predicted(function: tl.Activation, x: Any, mean: Any, scale: Any, bias: Any) -> Any:
    return activate(function, (x - mean) * scale + bias)[0]


def _is_predicting(site: tl.Site) -> bool:
    return not site.wanted and not site.updating


class _Job(NamedTuple):
    samples: int
    channels: int
    plane: int
    formulas: tuple[int, int]
    x: int
    error: int
    result: int
    factors: int
    means: int
    # With pooling, the unpooled output and its gradient exist one plane at a time, in `images`.
    pooling: pooling.Job
    pools_result: int
    spreads_error: int


@kernel
def _each_plane(job: _Job) -> None:
    """Run one or two formulas on each plane, and keep the mean of what each returns.

    A plane is one channel of one sample. It stays in cache between the two formulas.
    """
    for index in range(job.samples * job.channels):
        at, means = index * job.plane, job.means + 2 * index
        factors = job.factors + index % job.channels * _FACTORS
        error = job.pooling.images if job.spreads_error else job.error + at
        result = job.pooling.images if job.pools_result else job.result + at
        if job.spreads_error:
            pooling.spread_plane(job.pooling, index, error)
        for which in range(2):
            code = job.formulas[which]
            if code:
                total = apply(code, job.plane, job.x + at, error, result, factors, means)
                write(means + which, total / job.plane)
        if job.pools_result:
            pooling.pool_plane(job.pooling, index, result)


@attrs.frozen(eq=False)
class BatchNorm(Kernel[batch_norm.BatchNorm]):
    """The batch norm kernel. Each way takes one pass for the statistics and one for the result."""

    function: tl.Activation = attrs.Factory(lambda: tl.activations.Identity())
    pool: pooling.MaxPool | None = None

    def followed_by(self, function: tl.Activation, site: tl.Site) -> Self | None:
        is_free = type(self.function) is tl.activations.Identity and self.pool is None
        return attrs.evolve(self, function=function) if is_free else None

    def absorbing(self, following: tl.Layer, site: tl.Site) -> Self | None:
        if not isinstance(following, pooling.MaxPool) or self.pool or _is_predicting(site):
            return None
        return attrs.evolve(self, pool=following)

    def accepts(self, site: tl.Site) -> bool:
        if _is_predicting(site):
            return True
        shape, uses = site.inputs[0].shape, site.node.parameters
        trained = any(uses[role].name in site.wanted for role in ("running_mean", "running_var"))
        has_planes = self.original.axis == 1 and math.prod(shape[2:]) >= _SMALLEST_PLANE
        return has_planes and not trained and not any(site.inputs[1:])

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        if _is_predicting(site):
            return {"scale": tl.Scratch(site.parameters["running_var"].shape, "forward")}
        batch, channels, *plane = site.inputs[0].shape
        requests = {
            "factors": tl.Scratch((channels, _FACTORS)),
            "reciprocal": tl.Scratch((channels,)),
            "means": tl.Scratch((batch, channels, 2)),
        }
        if self.pool is not None:
            requests |= self.pool.scratch(site)
            # One for each thread, with a gap so that they seldom share a cache line.
            requests["planes"] = tl.Scratch((len(self._parts(site)), math.prod(plane) + LANES))
        return requests

    def _parts(self, site: tl.Site) -> list[slice]:
        return split(site.inputs[0].shape[0], 16 * site.inputs[0].size, self.threads)

    def _pass(
        self, call: tl.Call, first: int, second: int = 0, *, error: Any = None, result: Any = None
    ) -> Work:
        """Return a pass of one or two formulas, which read `error` and fill `result` if given.

        With pooling, `error` has the pooled shape, and so has the result of a pass without one.
        """
        x, factors, means = call.input, call.scratch["factors"], call.scratch["means"]
        pooled, jobs = result if error is None else error, []
        for part, rows in enumerate(self._parts(call.site)):
            pool_job = pooling.Job()
            if self.pool is not None and pooled is not None:
                pool_job = self.pool.job(call, rows, call.scratch["planes"][part], pooled)
            job = _Job(
                samples=rows.stop - rows.start,
                channels=x.shape[1],
                plane=x[0, 0].size,
                formulas=(first, second),
                x=address(x[rows]),
                error=address((x if error is None else error)[rows]),
                result=address((x if result is None else result)[rows]),
                factors=address(factors),
                means=address(means[rows]),
                pooling=pool_job,
                pools_result=bool(pool_job.planes) and error is None,
                spreads_error=bool(pool_job.planes) and error is not None,
            )
            jobs.append(_each_plane(job))
        return at_once(jobs)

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
        measure = self._pass(call, compiled(element, unroll=4), compiled(_squares, unroll=4))
        normalise = self._pass(call, compiled(_output, function), result=call.output)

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
        moments = self._pass(
            call, *(compiled(_error, function, n, unroll=2) for n in (0, 1)), error=error
        )
        spread = None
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
