"""Operators that change the resolution of a signal or an image."""

from collections.abc import Callable

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator
from tapeloom_plugins.formats.onnx.importing.operators.tensors import (
    as_tensor,
    axes_of,
    count_to,
    floating,
    length,
    xp,
)

_ROUNDINGS: dict[str, Callable[[tl.Tensor], tl.Tensor]] = {
    "round_prefer_floor": lambda place: xp.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: xp.floor(place + 0.5),
    "floor": xp.floor,
    "ceil": xp.ceil,
}
_CHOICES = {  # The first is the default.
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": tuple(_ROUNDINGS),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ),
}


def resize(operator: Operator) -> tl.Tensor:
    """Resize and Upsample, one axis at a time.

    Positions and weights follow from the shapes, so they are worked out once, at binding.
    """
    # ONNX Runtime finds them in float32, and its rounding decides sizes and nearest neighbours.
    operator.precision = "float32"
    return _Resize(operator).result()


class _Resize:
    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.mode, self.rounding, self.policy, self.transformation = map(self._choice, _CHOICES)
        self.is_old = operator.opset < 11
        if self.is_old:
            self.transformation, self.rounding = "asymmetric", "floor"
        self.antialias = operator.attribute("antialias", 0)
        self.exclude_outside = operator.attribute("exclude_outside", 0)
        self.sharpness = operator.attribute("cubic_coeff_a", -0.75)
        self.outside = operator.attribute("extrapolation_value", 0.0)
        self.x = operator.tensor(0)
        self.axes = axes_of(self.x, operator.attribute("axes"))
        if self.mode != "nearest" and self.x.dtype is not None:
            operator.refuse(f"mode={self.mode!r} on integers")

    def _choice(self, name: str) -> str:
        choice = self.operator.attribute(name, _CHOICES[name][0]).replace("bilinear", "linear")
        if choice not in _CHOICES[name]:
            self.operator.refuse(f"{name}={choice!r}")
        return str(choice if choice in _CHOICES[name] else _CHOICES[name][0])

    def result(self) -> tl.Tensor:
        operator, x, count = self.operator, self.x, len(self.axes)
        by_size = operator.input(3) is not None and operator.known_shape(3) != (0,)
        position = 3 if by_size else 1 if self.is_old else 2
        if (known := operator.attribute("scales")) is not None:
            asked = tl.layers.Constant(known)()
        else:
            asked = self.operator.setting(position, 1)
            known = operator.known_contents(position) or (None,) * count
        if len(known) != count:
            raise tl.UsageError(f"needs scales or sizes for each of its {count} axes.")

        old = [floating(length(x, axis)) for axis in self.axes]
        scales = [asked[at] / old[at] if by_size else asked[at] for at in range(count)]
        stretches = self.policy == "stretch" or not by_size
        if not stretches:
            common = (xp.min if self.policy == "not_larger" else xp.max)(xp.stack(scales))
            scales = [common] * count
        for at, axis in enumerate(self.axes):
            if stretches and self._keeps(at, known[at], by_size=by_size):
                continue
            if not by_size and self._repeats(known[at]):
                x = xp.repeat(x, int(known[at]), axis)
                continue
            exact = old[at] * scales[at]
            new = asked[at] if by_size and stretches else xp.floor(exact + 0.5 * by_size)
            x = self._along(x, at, old[at], floating(new), scales[at])
        if by_size and stretches and self.axes == tuple(range(x.ndim)):
            # This refuses sizes that change an axis which was taken to be kept.
            x = self.operator.apply(tl.layers.Reshape(), x, operator.input(3))
        return x

    def _keeps(self, at: int, asked: float | None, *, by_size: bool) -> bool:
        """Whether one of the axes is left as it is, at every size."""
        if self.transformation == "tf_crop_and_resize":
            region = self.operator.known_contents(1)
            if region is None or region[at :: len(self.axes)] != (0, 1):
                return False
        if not by_size:
            return bool(asked == 1)
        x, sizes = self.operator.spec(0), self.operator.spec(3)
        if x is None or sizes is None or self.operator.known_contents(3) is None:
            return False
        return bool(np.asarray(sizes.value)[at] == x.shape[self.axes[at]])

    def _repeats(self, scale: float | None) -> bool:
        """Whether each element is just repeated, which has a far faster gradient than gathering."""
        if self.mode != "nearest" or scale is None or scale < 1 or scale % 1:
            return False
        if self.transformation in ("asymmetric", "tf_half_pixel_for_nn"):
            return self.rounding == "floor"
        return "half_pixel" in self.transformation and self.rounding.startswith("round")

    def _along(
        self, x: tl.Tensor, at: int, old: tl.Tensor, new: tl.Tensor, scale: tl.Tensor
    ) -> tl.Tensor:
        axis = self.axes[at]
        after = (..., *[None] * (x.ndim - axis - 1))
        place = self._places(at, old, new, scale)

        def read(taps: tl.Tensor) -> tl.Tensor:
            return xp.take(x, as_tensor(xp.clip(taps, 0, old - 1), "int64"), axis)

        if self.mode == "nearest":
            nearest = _ROUNDINGS[self.rounding](place)
            y = read(xp.where(scale < 1, xp.ceil(place), nearest) if self.is_old else nearest)
        else:
            taps, weights = self._filter(place, old, scale)
            y = (read(taps) * weights[after]).sum(axis)
        if self.transformation != "tf_crop_and_resize":
            return y
        beyond = (place < 0) | (place > old - 1)
        return xp.where(beyond[after], as_tensor(self.outside, x.dtype), y)

    def _places(self, at: int, old: tl.Tensor, new: tl.Tensor, scale: tl.Tensor) -> tl.Tensor:
        """Return where each element of the result lies in the input."""
        index = floating(count_to(new))
        match self.transformation:
            case "asymmetric":
                return index / scale
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / scale
            case "align_corners":
                return index * (old - 1) / xp.maximum(new - 1, 1)
            case "tf_crop_and_resize":
                region = self.operator.setting(1, 1)
                start, stop = region[at], region[at + len(self.axes)]
                spread = index * (stop - start) * (old - 1) / xp.maximum(new - 1, 1)
                return xp.where(new > 1, start * (old - 1) + spread, (start + stop) * (old - 1) / 2)
        place = (index + 0.5) / scale - 0.5
        if self.transformation == "half_pixel_symmetric":
            return place + old / 2 * (1 - new / (old * scale))
        return xp.where(new > 1, place, 0) if self.transformation.startswith("pytorch") else place

    def _filter(
        self, place: tl.Tensor, old: tl.Tensor, scale: tl.Tensor
    ) -> tuple[tl.Tensor, tl.Tensor]:
        """Return the positions to read and their weights, each of shape (taps, new size)."""
        reach, a = 1 if self.mode == "linear" else 2, self.sharpness
        # To avoid aliasing, the filter widens by as much as the axis shrinks.
        squeeze = xp.minimum(scale, 1) if self.antialias else floating(1)
        radius = as_tensor(xp.ceil(reach / squeeze), "int64")
        taps = xp.floor(place) + count_to(1 + radius, 1 - radius)[:, None]
        gap = abs(taps - place) * squeeze
        if self.mode == "linear":
            weights = xp.maximum(1 - gap, 0)
        else:  # Keys' cubic convolution.
            near = ((a + 2) * gap - (a + 3)) * gap * gap + 1
            far = a * (((gap - 5) * gap + 8) * gap - 4)
            weights = xp.where(gap <= 1, near, xp.where(gap < 2, far, 0))
        if self.exclude_outside:
            weights = xp.where((taps < 0) | (taps >= old), 0, weights)
        if self.antialias or self.exclude_outside:
            weights = weights / weights.sum(0)
        return taps, weights


def blocks(operator: Operator) -> tl.Tensor:
    """DepthToSpace and SpaceToDepth."""
    block, mode = operator.attribute("blocksize"), operator.attribute("mode", "DCR")
    if mode not in ("DCR", "CRD"):
        operator.refuse(f"mode={mode!r}")
    # Where channel, row, row in block, column and column in block lie in the deep form.
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    spreading = operator.type == "DepthToSpace"
    x = operator.tensor(0, 4)
    channels, height, width = (length(x, axis) for axis in (1, 2, 3))
    if spreading:
        channels = channels // (block * block)
        depth = [block, block, channels] if mode == "DCR" else [channels, block, block]
        x = x.reshape(length(x, 0), *depth, height, width).transpose(order)
        return x.reshape(length(x, 0), channels, height * block, width * block)
    height, width = height // block, width // block
    x = x.reshape(length(x, 0), channels, height, block, width, block)
    x = x.transpose(np.argsort(order).tolist())
    return x.reshape(length(x, 0), channels * block * block, height, width)
