"""Reading and writing at positions that a tensor gives. Negative ones count from the end."""

from typing import Literal

import attrs

import tapeloom as tl
from tapeloom_plugins.layers.shapes.arguments import along, checked_axes

_COMBINERS = {"add": "add", "multiply": "multiply", "max": "maximum", "min": "minimum"}


def _check_dtype(indices: tl.Spec) -> None:
    if indices.dtype.kind not in "iu":
        raise tl.UsageError(f"expects integer indices, but got {indices.dtype}. Cast them first.")


def _check_range(indices: tl.Array, size: int) -> None:
    """Refuse an index that is out of range, which some array modules would wrap around."""
    if indices.size:
        low, high = int(indices.min()), int(indices.max())
        if low < -size or high >= size:
            raise tl.UsageError(
                f"expects indices from {-size} to {size - 1}, "
                f"but got {low if low < -size else high}."
            )


@attrs.frozen
class Gather(tl.Layer):
    """Called on (x, indices): the entries of x at those positions of `axis`."""

    axis: int = 0

    backward_reads = ("inputs",)

    def output(self, x: tl.Spec, indices: tl.Spec) -> tl.Spec:
        _check_dtype(indices)
        (axis,) = checked_axes([self.axis], x.ndim)
        return x.with_shape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])

    def forward(self, call: tl.Call) -> None:
        x, indices = call.inputs
        _check_range(indices, x.shape[self.axis])
        call.xp.take(x, indices.astype("int64", copy=False), axis=self.axis, out=call.output)

    def backward(self, call: tl.Call) -> None:
        gradient, indices = call.input_gradient, call.inputs[1]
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
    Of the reductions, only `"add"` has a gradient.
    """

    reduction: Literal["add", "multiply", "max", "min"] | None = None

    backward_reads = ("inputs",)

    @property
    def differentiable(self) -> bool:  # type: ignore[override]
        return self.reduction in (None, "add")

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
        if self.reduction is None:
            call.output[place] = updates
        else:
            getattr(call.xp, _COMBINERS[self.reduction]).at(call.output, place, updates)

    def backward(self, call: tl.Call) -> None:
        (gradient, _, updates_gradient), place = call.input_gradients, self._place(call)
        if gradient is not None:
            gradient[...] = call.output_gradient
            if self.reduction is None:
                gradient[place] = 0
        if updates_gradient is not None:
            updates_gradient[...] = call.output_gradient[place]

    def _place(self, call: tl.Call) -> tuple[tl.Array, ...]:
        indices = call.inputs[1]
        return tuple(indices[..., axis] for axis in range(indices.shape[-1]))
