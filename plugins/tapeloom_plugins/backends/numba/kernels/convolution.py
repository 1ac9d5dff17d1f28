"""The convolution kernel, which sets up the buffers and tables for `convolution_loops`.

A *tap* is one position within a filter's window. `grids` explains grids and phases.
"""

import functools
import math
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address
from tapeloom_plugins.backends.numba.blocks.products import packed_size
from tapeloom_plugins.backends.numba.blocks.programs import Program, Work, at_once, in_turn
from tapeloom_plugins.backends.numba.blocks.rows import element, spread
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.kernels import convolution_loops as loops
from tapeloom_plugins.backends.numba.kernels.base import Kernel
from tapeloom_plugins.backends.numba.kernels.grids import Grid, lay_out
from tapeloom_plugins.layers.convolution import layers

# Past these, one image is too little work for each pass over the weights, and BLAS wins.
_FEWEST_POSITIONS = 32
_MOST_TRAINED_WEIGHTS = 1 << 18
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
class Conv(Kernel[layers.Conv]):
    """Convolution over any number of axes."""

    def accepts(self, site: tl.Site) -> bool:
        wide = math.prod(site.outputs[0].shape[2:]) >= _FEWEST_POSITIONS
        small = site.parameters["weight"].size <= _MOST_TRAINED_WEIGHTS or not site.wanted
        padded = math.prod(axis.padded for axis in self.original.window(site.inputs[0]))
        indexable = padded * max(site.parameters["weight"].shape[:2]) < 2**28  # Tables are int32.
        plain = not site.node.parameters["weight"].transposed
        is_depthwise = self.original.groups > 1 == site.parameters["weight"].shape[1]
        return plain and indexable and (is_depthwise or (wide and small))

    def _parts(self, site: tl.Site) -> list[slice]:
        depth = math.prod(site.parameters["weight"].shape[1:]) + _MOVING_COST
        return split(
            site.inputs[0].shape[0] * self.original.groups,
            site.outputs[0].size * depth,
            self.threads,
        )

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        grid, parts = lay_out(self.original.window(site.inputs[0])), len(self._parts(site))
        weight = site.parameters["weight"]
        filters, channels = weight.shape[0] // self.original.groups, weight.shape[1]
        images = parts, channels * grid.channel + LANES
        responses = parts, grid.size - grid.span + filters * grid.size + LANES
        return {
            "images_forward": tl.Scratch(images, "forward"),
            "responses_forward": tl.Scratch(responses, "forward"),
            "images_backward": tl.Scratch(images, "backward"),
            "responses_backward": tl.Scratch(responses, "backward"),
            "packed": tl.Scratch((parts, packed_size(grid.span, filters)), "backward"),
            "sums": tl.Scratch((parts, weight.size + weight.shape[0]), "backward"),
        }

    def prepare(self, call: tl.Call) -> Passes:
        window = self.original.window(call.site.inputs[0])
        scratch, weight = call.scratch, call.parameters["weight"]
        grid, groups = lay_out(window), self.original.groups
        filters, channels = len(weight) // groups, weight.shape[1]
        table, parts = _forward_table(grid, channels), self._parts(call.site)

        def side(array: tl.Array, step: int, grids: tl.Array, size: int, runs: tl.Array) -> Any:
            place = address(array), array[0, 0].size, step, address(grids), size
            return loops.Side(array.shape[1], *place, address(runs), len(runs))

        def job(part: int, when: str, images: tl.Array, responses: tl.Array) -> loops.Job:
            rows, margin = parts[part], grid.size - grid.span
            images, responses = (
                a.reshape(len(a) * groups, -1, a[0, 0].size) for a in (images, responses)
            )
            inward = scratch[f"images_{when}"][part], grid.channel, grid.image_runs
            outward = scratch[f"responses_{when}"][part, margin:], grid.size, grid.output_runs
            return loops.Job(
                samples=rows.stop - rows.start,
                first_group=rows.start % groups,
                groups=groups,
                images=side(images[rows], window[-1].stride, *inward),
                responses=side(responses[rows], 1, *outward),
                span=grid.span,
                taps=len(grid.shifts),
                weights=address(weight),
                bias=address(call.parameters.get("bias")),
                formula=compiled(spread),
                table=address(table),
            )

        def together(loop: Any, jobs: list[loops.Job], *tables: tl.Array) -> Program:
            return at_once(loop(job, grid.image_runs, grid.output_runs, *tables) for job in jobs)

        jobs = [job(part, "forward", call.input, call.output) for part in range(len(parts))]
        forward = together(loops.forward, jobs, table)
        backward: list[Work] = []
        if call.parameter_gradients:
            has_few_pairs = filters * channels <= _MOST_PAIRS_FOR_DOTS
            jobs = [
                job(part, "backward", call.input, call.output_gradient)._replace(
                    weights=address(sums),
                    bias=address(sums[weight.size :]),
                    formula=compiled(element, unroll=2),
                    packed=address(scratch["packed"][part]),
                    dot=compiled(_product, unroll=2) if has_few_pairs else 0,
                )
                for part, sums in enumerate(scratch["sums"])
            ]
            backward += (
                together(loops.weight_gradients, jobs, table),
                lambda: _hand_over(call, groups),
            )
        if call.input_gradient is not None:
            steps, phases = _backward_tables(grid, channels, filters)
            listed: dict[str, Any] = {
                "table": address(steps),
                "phases": address(phases),
                "phase_count": len(phases),
            }
            jobs = [
                job(part, "backward", call.input_gradient, call.output_gradient)._replace(**listed)
                for part in range(len(parts))
            ]
            backward.append(together(loops.image_gradients, jobs, steps, phases))
        return forward, in_turn(backward)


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
