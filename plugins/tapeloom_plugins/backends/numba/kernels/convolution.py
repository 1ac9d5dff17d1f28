"""The convolution kernel, which sets up the buffers and tables for `convolution_loops`.

A *tap* is one position within a filter's window. `grids` explains grids and phases.
"""

import functools
import math
from typing import Any, Self

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address
from tapeloom_plugins.backends.numba.blocks.products import packed_size
from tapeloom_plugins.backends.numba.blocks.programs import at_once, in_turn
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.kernels import convolution_loops as loops
from tapeloom_plugins.backends.numba.kernels.base import Kernel, activate
from tapeloom_plugins.backends.numba.kernels.grids import Grid, lay_out
from tapeloom_plugins.layers.convolution import layers
from tapeloom_plugins.layers.convolution.window import Window

_MOST_PAIRS_FOR_DOTS = 4  # Of a group's channels and filters. More repay packing for a product.
_MOVING_COST = 16  # Copying to and from the grids costs as much as this many more weights.


@functools.lru_cache(maxsize=64)
def _forward_table(grid: Grid, channels: int) -> tl.Array:
    """Return a row for each (channel, tap): its index in a filter, and its offset in the grids."""
    starts = (np.arange(channels)[:, None] * grid.channel + grid.offsets).ravel()
    return np.stack([np.arange(starts.size), starts], axis=1).astype(np.int32)


@functools.lru_cache(maxsize=64)
def _backward_tables(grid: Grid, channels: int, filters: int) -> tuple[tl.Array, tl.Array]:
    """Return the two tables for the gradient of the images.

    The first has a row for each (filter, tap), grouped by phase: its index in the weights, and
    its offset in the grids. The second has a row for each phase: its first place, its number of
    places, and the start and length of its group in the first table.
    """
    steps, phases, numbers = [np.empty((0, 2))], [], np.arange(filters)[:, None]
    for phase in np.unique(grid.image_runs[:, 0] // grid.size):
        runs = grid.image_runs[grid.image_runs[:, 0] // grid.size == phase]
        first, end = runs[0, 0], runs[-1, 0] + runs[-1, 2]
        taps = np.flatnonzero(grid.phases == phase)
        phases.append((first, end - first, sum(map(len, steps)), filters * len(taps)))
        weights = numbers * channels * len(grid.phases) + taps
        starts = numbers * grid.size + first % grid.size - grid.shifts[taps]
        steps.append(np.stack([weights.ravel(), starts.ravel()], axis=1))
    return np.concatenate(steps).astype(np.int32), np.array(phases, np.int32)


@attrs.frozen(eq=False)
class Convolution(Kernel[layers.Convolution]):
    """What the plain and the transposed kernel share. The names are those of the plain one."""

    function: tl.Activation | None = None

    @property
    def backward_reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("inputs", "outputs") if self.function else ("inputs",)

    def accepts(self, site: tl.Site) -> bool:
        padded = math.prod(axis.padded for axis in self.original.window(site.inputs[0]))
        indexable = padded * max(site.parameters["weight"].shape[:2]) < 2**28  # Tables are int32.
        return indexable and not site.node.parameters["weight"].transposed

    def followed_by(self, function: tl.Activation, site: tl.Site) -> Self | None:
        # Going back, only the output is at hand, and that gives the slope of few functions.
        fits = not site.wanted or type(function) is tl.activations.ReLU
        return attrs.evolve(self, function=function) if fits and not self.function else None

    def _parts(self, site: tl.Site) -> list[slice]:
        depth = math.prod(site.parameters["weight"].shape[1:]) + _MOVING_COST
        samples = site.inputs[0].shape[0] * self.original.groups
        return split(samples, site.outputs[0].size * depth, self.threads)

    def _grids(self, site: tl.Site) -> dict[str, tl.Shape]:
        """Return the shapes of the buffers of grids, with a row for each thread."""
        window, parts = self.original.window(site.inputs[0]), len(self._parts(site))
        if is_pointwise(window):
            return dict.fromkeys(("images", "responses"), (parts, 0))
        grid, weight = lay_out(window), site.parameters["weight"]
        filters, channels = weight.shape[0] // self.original.groups, weight.shape[1]
        return {
            "images": (parts, channels * grid.channel + LANES),
            "responses": (parts, grid.size - grid.span + filters * grid.size + LANES),
        }

    def _jobs(
        self, call: tl.Call, when: str, images: tl.Array, responses: tl.Array
    ) -> list[loops.Job]:
        """Return each thread's job, as far as all the loops agree on it."""
        window, groups = self.original.window(call.site.inputs[0]), self.original.groups
        grid, weight, jobs = lay_out(window), call.parameters["weight"], []
        images, responses = (
            a.reshape(len(a) * groups, -1, a[0, 0].size) for a in (images, responses)
        )
        # As scratch, the tables outlive their caches.
        table = call.scratch.setdefault("table", _forward_table(grid, weight.shape[1]))
        image_runs = call.scratch.setdefault("image_runs", grid.image_runs)
        output_runs = call.scratch.setdefault("output_runs", grid.output_runs)

        def side(array: tl.Array, step: int, grids: tl.Array, size: int, runs: tl.Array) -> Any:
            place = address(array), array.shape[2], step, address(grids), size
            return loops.Side(array.shape[1], *place, address(runs), len(runs))

        for part, rows in enumerate(self._parts(call.site)):
            inward = call.scratch[f"images_{when}"][part], grid.channel, image_runs
            outward = call.scratch[f"responses_{when}"][part, grid.size - grid.span :]
            job = loops.Job(
                samples=rows.stop - rows.start,
                first_group=rows.start % groups,
                groups=groups,
                images=side(images[rows], window[-1].stride, *inward),
                responses=side(responses[rows], 1, outward, grid.size, output_runs),
                is_pointwise=is_pointwise(window),
                span=grid.span,
                taps=len(grid.shifts),
                weights=address(weight),
                table=address(table),
            )
            jobs.append(job)
        return jobs

    def _finishing(self, call: tl.Call) -> dict[str, Any]:
        bias = call.parameters.get("bias")
        if bias is None and self.function is None:
            return {}
        return {"bias": address(bias), "finish": compiled(_finish, self.function, bias is not None)}

    def _spreading(self, call: tl.Call, job: loops.Job, grids: tl.Array) -> loops.Job:
        """Return a job that fills its images from its responses."""
        grid = lay_out(self.original.window(call.site.inputs[0]))
        tables = _backward_tables(grid, job.images.channels, job.responses.channels)
        steps, phases = map(call.scratch.setdefault, ("steps", "phases"), tables)
        return job._replace(
            gradient_grids=address(grids),
            has_gaps=int(grid.image_runs[:, 2].sum() < job.images.plane),
            steps=address(steps),
            phases=address(phases),
            phase_count=len(phases),
        )


@attrs.frozen(eq=False)
class Conv(Convolution):
    """Convolution over any number of axes, with any activation that follows it."""

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        grids, weight = self._grids(site), site.parameters["weight"]
        parts, filters = len(self._parts(site)), weight.shape[0] // self.original.groups
        span = lay_out(self.original.window(site.inputs[0])).span
        backward = {f"{name}_backward": shape for name, shape in grids.items()} | {
            "gradient_grids": grids["images"],
            "errors": (parts, filters * math.prod(site.outputs[0].shape[2:])),
            "packed": (parts, packed_size(span, filters)),
            "sums": (parts, weight.size + weight.shape[0]),
        }
        requests = {
            f"{name}_forward": tl.Scratch(shape, "forward") for name, shape in grids.items()
        }
        return requests | {name: tl.Scratch(shape, "backward") for name, shape in backward.items()}

    def prepare(self, call: tl.Call) -> Passes:
        jobs = self._jobs(call, "forward", call.input, call.output)
        forward = at_once(loops.forward(job._replace(**self._finishing(call))) for job in jobs)
        if not call.site.wanted:
            return forward, in_turn([])
        scratch, weights, backward = call.scratch, call.parameters["weight"].size, []
        for part, job in enumerate(self._jobs(call, "backward", call.input, call.output_gradient)):
            job = job._replace(
                outputs=job.responses.array - address(call.output_gradient) + address(call.output),
                errors=address(scratch["errors"][part]),
                chain=compiled(chain_formula, self.function, unroll=2),
                bias_sums=address(scratch["sums"][part, weights:]),
            )
            if "weight" in call.parameter_gradients:
                has_few_pairs = job.responses.channels * job.images.channels <= _MOST_PAIRS_FOR_DOTS
                job = job._replace(
                    weight_sums=address(scratch["sums"][part]),
                    packed=address(scratch["packed"][part]),
                    dot=compiled(_product, unroll=4) if has_few_pairs else 0,
                )
            if call.input_gradient is not None:
                gradients = job.images.array - address(call.input) + address(call.input_gradient)
                job = self._spreading(call, job, scratch["gradient_grids"][part])
                job = job._replace(gradients=gradients)
            backward.append(loops.backward(job))
        hand_over = functools.partial(_hand_over, call, self.original.groups)
        return forward, in_turn([at_once(backward), *[hand_over] * bool(call.parameter_gradients)])


@attrs.frozen(eq=False)
class ConvTranspose(Convolution):
    """Transposed convolution, where no gradient is wanted."""

    def accepts(self, site: tl.Site) -> bool:
        return not site.wanted and super().accepts(site)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        grids = self._grids(site).items()
        return {f"{name}_forward": tl.Scratch(shape, "forward") for name, shape in grids}

    def prepare(self, call: tl.Call) -> Passes:
        jobs = self._jobs(call, "forward", call.output, call.input)
        return at_once(
            loops.backward(
                self._spreading(call, job, grids)._replace(
                    gradients=job.images.array, **self._finishing(call)
                )
            )
            for job, grids in zip(jobs, call.scratch["images_forward"], strict=True)
        ), in_turn([])


def is_pointwise(window: Window) -> bool:
    """Whether each window is just the element at its own position."""
    return all(a.kernel == a.stride == 1 and a.positions == a.size and not a.before for a in window)


def _finish(function: tl.Activation | None, has_bias: bool, y: Row, bias: Row) -> None:
    total = y[0] + bias.scalars(1)[0] if has_bias else y[0]
    y[0] = total if function is None else activate(function, total)[0]


def chain_formula(function: tl.Activation | None, error: Row, y: Row, result: Row) -> Any:
    """The formula for the gradient before an activation whose slope follows from its value."""
    result[0] = value = error[0] if function is None else error[0] * function.slope(np, y[0], y[0])
    return value


def _product(first: Row, second: Row) -> Any:
    return first[0] * second[0]


def _hand_over(call: tl.Call, groups: int) -> None:
    """Add up each thread's gradients, and put them in the parameters' layout."""
    total = call.scratch["sums"].sum(axis=0)
    filters, channels = call.parameters["weight"].shape[:2]
    by_group = total[:-filters].reshape(groups, -1, channels, filters // groups)
    found = {"weight": by_group.swapaxes(1, 3), "bias": total[-filters:]}
    for role, gradient in call.parameter_gradients.items():
        gradient[...] = found[role].reshape(gradient.shape)
