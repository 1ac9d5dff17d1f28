"""The geometry of a sliding window, which convolution and pooling share.

A *position* is one placement of the window, and gives one output element. A *tap* is one element of
the kernel.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import attrs

import tapeloom as tl
from tapeloom.extend import sizes

Sizes: TypeAlias = tl.Positive[int] | tuple[tl.Positive[int], ...]
"""One size for all spatial axes, or one for each."""

Padding: TypeAlias = (
    tl.NonNegative[int]
    | tuple[tl.NonNegative[int] | tuple[tl.NonNegative[int], tl.NonNegative[int]], ...]
    | Literal["valid", "same", "same_lower", "causal"]
)
"""One amount for all, or an amount or a (before, after) pair for each spatial axis.

`"same"` pads so that the output has size / stride positions, rounded up, and puts an odd
element at the end. `"same_lower"` puts it at the start. `"causal"` gives as many positions, and
pads only the start, so that position p reads nothing after element p·stride.
"""


@attrs.frozen
class Axis:
    """One spatial axis. Tap t at position p reads element p·stride + t·dilation − before."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0
    positions: int = 0

    @property
    def span(self) -> int:
        """The distance that one window covers."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        """The length that holds the image and every window."""
        last = (self.positions - 1) * self.stride + self.span
        return sizes.maximum(self.before + self.size, last)  # type: ignore[no-any-return]

    def useful_taps(self) -> Sequence[int]:
        """Return the taps. Of a kernel longer than the image, only those that ever read it."""
        if isinstance(self.size, sizes.Size) or self.kernel <= max(self.size, self.positions):
            return range(self.kernel)
        taps: set[int] = set()
        for position in range(self.positions):
            start = position * self.stride - self.before
            first, end = -(start // self.dilation), -((start - self.size) // self.dilation)
            taps.update(range(max(first, 0), min(end, self.kernel)))
        return sorted(taps)

    def overlap(self, tap: int) -> tuple[slice, slice]:
        """Return the positions where a tap reads the image, not padding, and what it reads."""
        offset = tap * self.dilation - self.before
        first = sizes.maximum(0, -(offset // self.stride))
        inside = (self.size - 1 - offset) // self.stride + 1
        end = sizes.maximum(first, sizes.minimum(self.positions, inside))
        start = first * self.stride + offset
        return slice(first, end), slice(start, start + (end - first) * self.stride, self.stride)


Window: TypeAlias = tuple[Axis, ...]


def sliding_axes(window: Window) -> tuple[int, ...]:
    """Return the image's axes along which the window does more than take each element alone."""
    return tuple(
        at
        for at, axis in enumerate(window, 2)
        if (axis.span, axis.stride, axis.before, axis.positions) != (1, 1, 0, axis.size)
    )


def spatial_shape(x: tl.Spec, rank: int | None) -> tl.Shape:
    """Return the sizes after the channel axis, of which there must be `rank` if that is given."""
    if x.ndim < 3 or rank not in (None, x.ndim - 2):
        axes = {1: "length", 2: "height, width"}.get(rank or 0, "...")
        raise tl.UsageError(f"expects shape (batch, channels, {axes}), but got {x.shape}.")
    return x.shape[2:]


def per_axis(name: str, setting: object, rank: int) -> tuple[Any, ...]:
    """Return a setting's value for each spatial axis."""
    values = setting if isinstance(setting, tuple) else (setting,) * rank
    if len(values) != rank:
        raise tl.UsageError(
            f"needs one {name} for all spatial axes, or one for each of {rank}, but has {setting}."
        )
    return values


@functools.lru_cache(maxsize=1024)
def slide(
    shape: tl.Shape,
    kernel_size: Sizes,
    stride: Sizes,
    dilation: Sizes,
    padding: Padding,
    ceil_mode: bool = False,
) -> Window:
    """Return the window over an image of this spatial shape."""
    window = []
    for axis, wanted in _axes(shape, kernel_size, stride, dilation, padding):
        covered = (axis.size - 1) // axis.stride * axis.stride + axis.span
        shortfall = covered - axis.size
        before, after = (axis.span - 1, 0) if wanted == "causal" else _amounts(wanted, shortfall)
        room = before + axis.size + after - axis.span
        positions = (-(-room // axis.stride) if ceil_mode else room // axis.stride) + 1
        if ceil_mode:  # Rounding up never adds a window that starts past the image.
            inside = (before + axis.size - 1) // axis.stride + 1
            positions = sizes.maximum(sizes.minimum(positions, inside), positions - 1)
        if positions < 1:
            raise tl.UsageError(
                f"has a window that spans {axis.span}, which does not fit in a spatial shape of "
                f"{shape}. Give it a larger input, or more padding."
            )
        window.append(attrs.evolve(axis, before=before, after=after, positions=positions))
    return tuple(window)


@functools.lru_cache(maxsize=1024)
def slide_transposed(
    positions: tl.Shape,
    kernel_size: Sizes,
    stride: Sizes,
    dilation: Sizes,
    padding: Padding,
    output_padding: int | tuple[int, ...],
) -> Window:
    """Return a transposed convolution's window, whose positions are the input's elements."""
    window = []
    extras = per_axis("output_padding", output_padding, len(positions))
    axes = _axes(positions, kernel_size, stride, dilation, padding)
    for (axis, wanted), extra, count in zip(axes, extras, positions, strict=True):
        covered = (count - 1) * axis.stride + axis.span + extra
        excess = sizes.maximum(covered - count * axis.stride, 0)
        # An input spreads forward from its own place, so a causal output loses only its end.
        before, after = (0, excess) if wanted == "causal" else _amounts(wanted, excess)
        same = wanted in ("same", "same_lower", "causal")
        size = count * axis.stride if same else covered - before - after
        if size < 1:
            raise tl.UsageError(
                f"has padding {padding}, which leaves nothing of a spatial shape of {positions}. "
                "Give it a larger input, or less padding."
            )
        window.append(attrs.evolve(axis, size=size, before=before, after=after, positions=count))
    return tuple(window)


@functools.lru_cache(maxsize=256)
def overlaps(window: Window, *, every_tap: bool = False) -> Sequence[tuple[Any, Any]]:
    """Return, for each tap in row-major order, its index into the output and into the image.

    Without `every_tap`, those that read only padding may be left out.
    """
    along = [
        [axis.overlap(tap) for tap in (range(axis.kernel) if every_tap else axis.useful_taps())]
        for axis in window
    ]
    return [
        ((..., *(pair[0] for pair in pairs)), (..., *(pair[1] for pair in pairs)))
        for pairs in itertools.product(*along)
    ]


def _axes(
    shape: tl.Shape, kernel_size: Sizes, stride: Sizes, dilation: Sizes, padding: Padding
) -> list[tuple[Axis, object]]:
    named = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    columns = [per_axis(name, setting, len(shape)) for name, setting in named.items()]
    return list(
        zip(map(Axis, shape, *columns), per_axis("padding", padding, len(shape)), strict=True)
    )


def _amounts(wanted: object, shortfall: int) -> tuple[int, int]:
    """Return the padding before and after an axis. `"same"` shares out `shortfall`."""
    half, odd = divmod(sizes.maximum(shortfall, 0), 2)
    if isinstance(wanted, str):
        return {"valid": (0, 0), "same": (half, half + odd), "same_lower": (half + odd, half)}[
            wanted
        ]
    return wanted if isinstance(wanted, tuple) else (wanted, wanted)
