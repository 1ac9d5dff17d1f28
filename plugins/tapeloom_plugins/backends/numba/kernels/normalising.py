"""What batch and group norm share: passes over planes, with any activation and max pooling."""

import math
from typing import Any, NamedTuple, Self, TypeVar

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.formulas import Row, apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, write
from tapeloom_plugins.backends.numba.blocks.programs import Work, at_once, kernel
from tapeloom_plugins.backends.numba.blocks.rows import element
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.kernels import pooling
from tapeloom_plugins.backends.numba.kernels.base import Kernel, activate

_Layer = TypeVar("_Layer")
SMALLEST_PLANE = 16
FACTORS = 5  # For each channel: mean, scale, bias, and the two corrections to the gradient.


def _squares(x: Row, other: Row, result: Row, factors: Row, plane_mean: Row) -> Any:
    return np.square(x[0] - plane_mean.scalars(1)[0])


def normalised(function: tl.Activation, x: Row, factors: Row) -> tuple[Any, Any, Any]:
    """Return the centred input, the output, and the activation's slope."""
    mean, scale, bias = factors.scalars(3)
    centred = x[0] - mean
    return centred, *activate(function, centred * scale + bias)


def _output(function: tl.Activation, x: Row, other: Row, y: Row, factors: Row) -> None:
    y[0] = normalised(function, x, factors)[1]


def _error(
    function: tl.Activation, moment: int, x: Row, error: Row, result: Row, factors: Row
) -> Any:
    centred, _, slope = normalised(function, x, factors)
    return error[0] * slope * centred**moment


class _Job(NamedTuple):
    planes: int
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
    for index in range(job.planes):
        at, means = index * job.plane, job.means + 2 * index
        factors = job.factors + index % job.channels * FACTORS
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
class Normalising(Kernel[_Layer]):
    """Each way takes one pass for the statistics and one for the result."""

    function: tl.Activation = attrs.Factory(lambda: tl.activations.Identity())
    pool: pooling.MaxPool | None = None

    def followed_by(self, function: tl.Activation, site: tl.Site) -> Self | None:
        is_free = type(self.function) is tl.activations.Identity and self.pool is None
        return attrs.evolve(self, function=function) if is_free else None

    def absorbing(self, following: tl.Layer, site: tl.Site) -> Self | None:
        is_training = site.wanted or site.updating
        if not isinstance(following, pooling.MaxPool) or self.pool or not is_training:
            return None
        return attrs.evolve(self, pool=following)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        batch, channels, *plane = site.inputs[0].shape
        requests = {"means": tl.Scratch((batch, channels, 2))}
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
            own = factors[rows] if factors.ndim == 3 else factors  # Samples may each have theirs.
            job = _Job(
                planes=(rows.stop - rows.start) * x.shape[1],
                channels=own.size // FACTORS,
                plane=x[0, 0].size,
                formulas=(first, second),
                x=address(x[rows]),
                error=address((x if error is None else error)[rows]),
                result=address((x if result is None else result)[rows]),
                factors=address(own),
                means=address(means[rows]),
                pooling=pool_job,
                pools_result=bool(pool_job.planes) and error is None,
                spreads_error=bool(pool_job.planes) and error is not None,
            )
            jobs.append(_each_plane(job))
        return at_once(jobs)

    def _forward_passes(self, call: tl.Call) -> tuple[Work, Work]:
        """Return the passes that find each plane's mean and variance, and that fill the output."""
        measure = self._pass(call, compiled(element, unroll=4), compiled(_squares, unroll=4))
        return measure, self._pass(call, compiled(_output, self.function), result=call.output)

    def _error_pass(self, call: tl.Call) -> Work:
        """Return the pass that finds each plane's mean error, and that times the centred input."""
        formulas = (compiled(_error, self.function, moment, unroll=2) for moment in (0, 1))
        return self._pass(call, *formulas, error=call.output_gradient)
