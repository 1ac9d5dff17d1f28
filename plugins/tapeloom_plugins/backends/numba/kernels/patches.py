"""The kernel for convolutions with many channels, which sets up `patch_loops`.

Plainly, a patch is one window, and there is one point. In Winograd's F(4×4, 3×3), as in Lavin and
Gray (2016), 6×6 pixels give 4×4 responses by way of 36 points, with a quarter of the products:

    responses = Aᵀ·((G·weights·Gᵀ) ∘ (Bᵀ·pixels·B))·A

A `tile` of responses is 4 long there. With 5 taps it is 2 long, and a signal has only one axis.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, stride
from tapeloom_plugins.backends.numba.blocks.products import PACKED, packed_size, packing
from tapeloom_plugins.backends.numba.blocks.programs import Program, at_once, in_turn
from tapeloom_plugins.backends.numba.blocks.rows import add_to, column_sums, each_element, each_row
from tapeloom_plugins.backends.numba.blocks.target import TILE_ROWS
from tapeloom_plugins.backends.numba.kernels import patch_loops as loops
from tapeloom_plugins.backends.numba.kernels.convolution import Convolution, chain_formula
from tapeloom_plugins.layers.convolution import layers
from tapeloom_plugins.layers.convolution.window import Window

_Matrix: TypeAlias = Sequence[Sequence[float]]
# For the points 0, 1, -1, 2, -½ and ∞, which round less than the usual ones with -2.
_B_TRANSPOSED = (
    (1, 1.5, -2, -1.5, 1, 0),
    (0, -1, -2.5, -0.5, 1, 0),
    (0, 1, 0.5, -2.5, 1, 0),
    (0, -0.5, -1, 0.5, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 1, 1.5, -2, -1.5, 1),
)
_POINTS = {0: 1, 1: -1 / 3, -1: 1 / 3, 2: 1 / 15, -0.5: -16 / 15}  # With the factors of G's rows.
SPAN = len(_B_TRANSPOSED)
"""The pixels along each axis of a patch in Winograd's way."""
_MOST_TAPS = 64  # The formulas are unrolled over them.
_CACHED = 96 * 1024  # Floats in the matrices.


def _mapped(
    matrix: _Matrix | None, own: Sequence[int], rows: Sequence[int], way: str,
    pixels: Row, matrices: Row,
) -> None:  # fmt: skip
    """The formula rows = M·pixels·Mᵀ, or its adjoint. `own` and `rows` list the blocks."""
    ends = (pixels, own), (matrices, rows)
    (source, read), (target, written) = ends if way == "gather" else ends[::-1]
    values: Iterable[Any] = (source[at] for at in read)
    if matrix is not None:
        factors = matrix if way == "gather" else list(zip(*matrix, strict=True))
        for _ in range(1 if len(rows) == SPAN else 2):  # Map the last axis, and make it the first.
            lines = list(zip(*[iter(values)] * len(factors[0]), strict=True))
            values = itertools.starmap(_dot, itertools.product(factors, lines))
    for at, value in zip(written, values, strict=True):
        target[at] = target[at] + value if way == "add" else value


def _powers(count: int, factors: Iterable[float]) -> _Matrix:
    """Return G or A: a row of powers for each point, times its factor."""
    pairs = zip(_POINTS, factors, strict=True)
    rows = (tuple(factor * point**n for n in range(count)) for point, factor in pairs)
    return (*rows, (0,) * (count - 1) + (1,))


def _dot(factors: Sequence[float], values: Sequence[Any]) -> Any:
    pairs = sorted(zip(factors, values, strict=True), key=lambda pair: pair[0] != 1)
    first, *others = (x if factor == 1 else factor * x for factor, x in pairs if factor)
    return sum(others, first)


class _Layout(NamedTuple):
    """Where one side lies as pixels: how many, the real ones, each patch's first, and its own."""

    size: int
    places: tl.Array
    origins: tl.Array
    patch: tuple[int, ...]


@functools.lru_cache(maxsize=64)
def _lay_out(window: Window, tile: int) -> tuple[_Layout, _Layout]:
    """Return the layouts of the images and the responses."""

    def layout(*axes: tuple[range, range, range]) -> _Layout:
        shape = [max(real.stop, starts[-1] + own[-1] + 1) for real, starts, own in axes]
        # The formulas depend on these sizes, so images of nearly one size share them.
        shape[1:] = [size + -size % (1 << max(0, size.bit_length() - 4)) for size in shape[1:]]
        places, origins, patch = (
            np.ravel_multi_index(np.ix_(*each), shape).ravel() for each in zip(*axes, strict=True)
        )
        return _Layout(math.prod(shape), places, origins, tuple(patch.tolist()))

    images = (
        (
            range(a.before, a.before + a.size),
            range(0, a.positions * a.stride, tile * a.stride),
            range(0, a.span + tile - 1, a.dilation),
        )
        for a in window
    )
    responses = ((range(a.positions), range(0, a.positions, tile), range(tile)) for a in window)
    return layout(*images), layout(*responses)


class _Plan(NamedTuple):
    """The sizes that `loops.Job` describes. Pairs are for the images and the responses."""

    layouts: tuple[_Layout, _Layout]
    channels: tuple[int, int]
    widths: tuple[int, int]
    points: int
    group: int
    rows: int
    room: int

    @property
    def weights(self) -> tl.Shape:
        return self.points, self.widths[0] | 1, self.widths[1]


@attrs.frozen(eq=False)
class Patches(Convolution):
    """A plain or transposed convolution of one group. A `tile` above 1 asks for Winograd's way."""

    tile: int = 1

    def accepts(self, site: tl.Site) -> bool:
        taps = math.prod(site.parameters["weight"].shape[2:])
        return self.original.groups == 1 and taps <= _MOST_TAPS and super().accepts(site)

    def _plan(self, site: tl.Site) -> _Plan:
        layouts = _lay_out(self.original.window(site.inputs[0]), self.tile)
        filters, channels = site.parameters["weight"].shape[:2]
        patches, pixels = len(layouts[0].origins), len(layouts[0].patch)
        points = 1 if self.tile == 1 else pixels
        depth, samples = (
            channels * pixels // points,
            -(-site.inputs[0].shape[0] // len(self._parts(site))),
        )
        most = min(max(_CACHED // (points * (depth + filters)), 12 * TILE_ROWS), 32 * TILE_ROWS)
        group = -(-samples // -(-samples // max(1, most // patches)))
        rounds = -(-group * patches // most)
        rows = -(-group * patches // (rounds * TILE_ROWS)) * TILE_ROWS
        room = (most + TILE_ROWS) | 1  # Matrices a power of two apart would share cache sets.
        return _Plan(layouts, (channels, filters), (depth, filters), points, group, rows, room)

    def _rooms(self, site: tl.Site, when: str) -> dict[str, tl.Shape]:
        """Return the shapes of one thread's buffers."""
        plan, output, shapes = self._plan(site), site.outputs[0].shape, dict[str, tl.Shape]()
        for at, layout in enumerate(plan.layouts):
            shapes[f"matrices {at}"] = plan.points, plan.room, plan.widths[at]
            pixels = plan.group, layout.size, plan.channels[at]
            shapes |= dict.fromkeys((f"read {at}", f"written {at}"), pixels)
        if when == "backward":
            shapes["packed"] = (packed_size(plan.rows, plan.widths[1]),)
            shapes |= {"errors": output[1:], "bias": output[1:2], "sums": plan.weights}
        return shapes

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        plan, parts = self._plan(site), len(self._parts(site))
        packed = max(packed_size(*plan.widths), packed_size(*plan.widths[::-1]))
        requests = {"mapped": tl.Scratch(plan.weights)}
        for when in ("forward", "backward"):
            shapes = {name: (parts, *shape) for name, shape in self._rooms(site, when).items()}
            shapes |= {"weights": (plan.points, packed), "turned": site.parameters["weight"].shape}
            requests |= {
                f"{name} {when}": tl.Scratch(shape, when) for name, shape in shapes.items()
            }
        return requests

    def _mapping(
        self, weight: tl.Array, turned: tl.Array, mapped: tl.Array, way: str
    ) -> list[Program]:
        """Turn weights into each point's matrix, or such matrices of gradients back."""
        (filters, channels), taps, is_onward = weight.shape[:2], weight[0, 0].size, way == "gather"
        places = np.arange(0, weight.size, filters, dtype=np.int32)
        planes, pixels, table = map(address, (weight, turned, places))
        job = loops.Turning(filters, len(places), planes, pixels, table, is_onward)
        step = channels if self.tile == 1 else mapped.shape[1]
        blocks = tuple(range(taps)), tuple(step * at for at in range(max(taps, len(mapped))))
        matrix = None if self.tile == 1 else _powers(weight.shape[-1], _POINTS.values())
        code = compiled(_mapped, matrix, *blocks, way)
        firsts = turned.reshape(channels, taps, filters)[:, 0], mapped[0, :channels]
        return [loops.turn(job, places), each_row(code, *firsts)][:: 1 if is_onward else -1]

    def _side(
        self, plan: _Plan, at: int, rooms: Mapping[str, tl.Array], source: Any, target: Any
    ) -> tuple[loops.Side, list[tl.Array]]:
        """Return the side of the images (0) or the responses (1), and the tables that it needs."""
        layout, channels = plan.layouts[at], plan.channels[at]
        origins = np.arange(plan.group)[:, None] * layout.size + layout.origins
        tables = [(channels * each).astype(np.int32) for each in (layout.places, origins)]
        matrix, rows = None, tuple(range(len(layout.patch)))
        if self.tile > 1:
            matrix = _powers(self.tile, [1] * len(_POINTS)) if at else _B_TRANSPOSED
            rows = tuple(plan.room * point for point in range(plan.points))
        formula = functools.partial(compiled, _mapped, matrix, layout.patch, rows)
        return loops.Side(
            channels=channels,
            plane=len(layout.places),
            size=layout.size * channels,
            width=plan.widths[at],
            places=address(tables[0]),
            origins=address(tables[1]),
            matrices=address(rooms[f"matrices {at}"]),
            source=address(source),
            read_pixels=address(rooms[f"read {at}"]),
            gather=0 if source is None else formula("gather"),
            target=address(target),
            written_pixels=address(rooms[f"written {at}"]),
            scatter=0 if target is None else formula("set" if at else "add"),
        ), tables

    def _pass(self, call: tl.Call, when: str, *ends: tuple[Any, Any]) -> list[Program]:
        """Return a pass, given a source and a target at the layer's input and at its output."""
        plan, parts, steps, jobs = self._plan(call.site), self._parts(call.site), [], []
        order = -1 if isinstance(self.original, layers.ConvTranspose) else 1
        weights, patches = call.scratch["mapped"][:, : plan.widths[0]], len(plan.layouts[0].origins)
        weights = weights if ends[::order][0][1] is None else weights.swapaxes(1, 2)
        strides = stride(weights, 1), stride(weights, 2)
        if parts[0].stop * patches > plan.rows and any(end[1] is not None for end in ends):
            packed = call.scratch[f"weights {when}"]  # They are used often enough to repay this.
            steps = [packing(*pair, self.threads) for pair in zip(packed, weights, strict=True)]
            weights, strides = packed, (PACKED, PACKED)
        for part, samples in enumerate(parts):
            rooms = {
                name: call.scratch[f"{name} {when}"][part] for name in self._rooms(call.site, when)
            }
            own = ([None if x is None else x[samples] for x in end] for end in ends[::order])
            sides, tables = zip(
                *(self._side(plan, at, rooms, *end) for at, end in enumerate(own)), strict=True
            )
            job = loops.Job(
                samples.stop - samples.start, plan.group, patches, plan.rows, plan.room,
                plan.points, sides[0], sides[1], address(weights), (stride(weights, 0), *strides),
            )  # fmt: skip
            if when == "forward":
                job = job._replace(**self._finishing(call))
            else:
                job = job._replace(
                    error_source=address(call.output_gradient[samples]),
                    outputs=address(call.output[samples]),
                    errors=address(rooms["errors"]),
                    chain=compiled(chain_formula, self.function, unroll=2),
                    weight_sums=0 if ends[0][0] is None else address(rooms["sums"]),
                    bias_sums=address(rooms["bias"]),
                    packed=address(rooms["packed"]),
                )
            jobs.append(loops.run(job, tables))
        return [*steps, at_once(jobs)]

    def prepare(self, call: tl.Call) -> Passes:
        scratch, gradients = call.scratch, call.parameter_gradients
        weights = call.parameters["weight"], scratch["turned forward"], scratch["mapped"]
        forward = self._mapping(*weights, "gather")
        forward += self._pass(call, "forward", (call.input, None), (None, call.output))
        if not call.site.wanted:
            return in_turn(forward), in_turn([])
        inward = call.input if "weight" in gradients else None, call.input_gradient
        backward = self._pass(call, "backward", inward, (call.output_gradient, None))
        if "bias" in gradients:
            backward += column_sums(gradients["bias"], scratch["bias backward"], 1)
        if "weight" in gradients:
            total, *others = scratch["sums backward"]
            add = functools.partial(each_element, compiled(add_to), threads=self.threads)
            backward += [add(share, total) for share in others]
            backward += self._mapping(gradients["weight"], scratch["turned backward"], total, "set")
        return in_turn(forward), in_turn(backward)
