"""Reading and writing at positions that a tensor gives. Negative ones count from the end."""

from typing import Any, Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Symbolic
from tapeloom_plugins.formulas.array_calls import check_range
from tapeloom_plugins.layers.shapes.arguments import along, checked_axes

_COMBINERS = {"add": "add", "multiply": "multiply", "max": "maximum", "min": "minimum"}


def _check_dtype(indices: tl.Spec) -> None:
    if indices.dtype.kind not in "iu":
        raise tl.UsageError(f"expects integer indices, but got {indices.dtype}. Cast them first.")


def _check_range(indices: tl.Array, size: int) -> None:
    if not isinstance(indices, Symbolic):  # A formula checks its own.
        check_range(indices, size)


def _widened(indices: tl.Array) -> tl.Array:
    """Return indices as int64. CuPy wraps negative ones in their own dtype, which can overflow."""
    return indices.astype("int64", copy=False)


def _combine_at(
    xp: Any, combine: Any, target: tl.Array, place: tuple[tl.Array, ...], updates: tl.Array
) -> None:
    """Do `combine.at(target, place, updates)`, which CuPy has only for some functions and dtypes.

    Sorting brings the updates for each position together, and a scan then combines each such run.
    """
    keys = xp.zeros(place[0].size, "int64")
    for indices, size in zip(place, target.shape, strict=False):
        keys = keys * size + indices.reshape(-1) % size
    order = xp.argsort(keys)
    keys, totals = keys[order], updates.reshape(len(keys), -1)[order]
    for shift in (1 << power for power in range((len(keys) - 1).bit_length())):
        same = (keys[shift:] == keys[:-shift])[:, None]
        totals[shift:] = xp.where(same, combine(totals[:-shift], totals[shift:]), totals[shift:])
    totals = totals[xp.searchsorted(keys, keys, side="right") - 1]
    place = tuple(indices.reshape(-1)[order] for indices in place)
    target[place] = combine(target[place], totals.reshape(-1, *target.shape[len(place) :]))


@attrs.frozen
class Gather(tl.Layer):
    """Called on (x, indices): the entries of x at those positions of `axis`."""

    axis: int = 0

    backward_reads = ("inputs",)

    def output(self, x: tl.Spec, indices: tl.Spec) -> tl.Spec:
        _check_dtype(indices)
        (axis,) = checked_axes([self.axis], x.ndim)
        return x.with_shape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return () if position else (self.axis,)

    def forward(self, call: tl.Call) -> None:
        x, indices = call.inputs
        _check_range(indices, x.shape[self.axis])
        call.xp.take(x, _widened(indices), axis=self.axis, out=call.output)

    def backward(self, call: tl.Call) -> None:
        gradient, indices = call.input_gradient, _widened(call.inputs[1])
        assert gradient is not None
        gradient.fill(0)
        place = along(self.axis % gradient.ndim, indices)
        if indices.size == 1:  # Nothing can repeat, and assignment is far faster.
            gradient[place] = call.output_gradient
        else:
            call.xp.add.at(gradient, place, call.output_gradient)


@attrs.frozen
class ScatterND(tl.Layer):
    """Called on (x, indices, updates): x with `updates[i]` written at `x[*indices[i]]`.

    With a `reduction`, updates are combined with what is there, and positions may repeat.
    Values that tie for `"max"` or `"min"` share the gradient.
    """

    reduction: Literal["add", "multiply", "max", "min"] | None = None

    backward_reads = ("inputs",)

    def output(self, x: tl.Spec, indices: tl.Spec, updates: tl.Spec) -> tl.Spec:
        _check_dtype(indices)
        depth = indices.shape[-1]
        needed = x.with_shape(*indices.shape[:-1], *x.shape[depth:])
        if not 0 < depth <= x.ndim or updates != needed:
            raise tl.UsageError(
                f"expects {x.dtype} updates of shape {needed.shape} for an input of shape "
                f"{x.shape} and indices of shape {indices.shape}, but got {updates}."
            )
        return x

    def forward(self, call: tl.Call) -> None:
        x, _, updates = call.inputs
        place = self._place(call)
        for indices, size in zip(place, x.shape, strict=False):
            _check_range(indices, size)
        call.output[...] = x
        self._write(call, self.reduction, call.output, updates)

    def backward(self, call: tl.Call) -> None:
        (gradient, _, updates_gradient), place = call.input_gradients, self._place(call)
        if gradient is not None:
            gradient[...] = call.output_gradient
            if self.reduction is None:
                gradient[place] = 0
        if updates_gradient is not None:
            updates_gradient[...] = call.output_gradient[place]
        if self.reduction not in (None, "add"):
            for found, slope in zip((gradient, updates_gradient), self._slopes(call), strict=True):
                if found is not None:
                    found *= slope

    def _slopes(self, call: tl.Call) -> tuple[tl.Array, tl.Array]:
        """Return the slope of the result in each element of x, and in each update."""
        (x, _, updates), place, xp = call.inputs, self._place(call), call.xp

        def count(in_x: tl.Array, in_updates: tl.Array) -> tl.Array:
            return self._write(call, "add", in_x.astype(x.dtype), in_updates.astype(x.dtype))

        if self.reduction != "multiply":
            y = self._write(call, self.reduction, x.copy(), updates)
            kept, written = x == y, updates == y[place]
            ties = xp.maximum(count(kept, written), 1)
            return kept / ties, written / ties[place]
        # A factor's slope is the product of the others, which a division cannot give at a zero.
        zeros = count(x == 0, updates == 0)
        own, given = xp.where(x == 0, 1, x), xp.where(updates == 0, 1, updates)
        product = self._write(call, "multiply", own.copy(), given)
        return (
            xp.where(zeros > (x == 0), 0, product / own),
            xp.where(zeros[place] > (updates == 0), 0, product[place] / given),
        )

    def _write(self, call: tl.Call, reduction: str | None, y: tl.Array, new: tl.Array) -> tl.Array:
        place = self._place(call)
        if reduction is None:
            y[place] = new
        elif call.xp is np:
            getattr(np, _COMBINERS[reduction]).at(y, place, new)
        elif new.size:
            _combine_at(call.xp, getattr(call.xp, _COMBINERS[reduction]), y, place, new)
        return y

    def _place(self, call: tl.Call) -> tuple[tl.Array, ...]:
        indices = _widened(call.inputs[1])
        return tuple(indices[..., axis] for axis in range(indices.shape[-1]))
