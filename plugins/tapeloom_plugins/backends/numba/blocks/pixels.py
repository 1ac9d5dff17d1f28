"""Transposing between *planes*, which each hold one channel, and *pixels* of all channels."""

from collections.abc import Callable

from llvmlite import ir

from tapeloom_plugins.backends.numba.blocks.compiling import inlined
from tapeloom_plugins.backends.numba.blocks.emitting import INDEX, WORD, Emitter, instructions
from tapeloom_plugins.backends.numba.blocks.memory import read, read_index, write
from tapeloom_plugins.backends.numba.blocks.tiles import SQUARE, transposed

_STRIP = 4 * SQUARE  # Pixels that are done together, so that whole cache lines are used at once.


def _square_mover(*, to_pixels: bool) -> Callable[..., None]:
    @instructions()
    def move(
        emitter: Emitter, planes: ir.Value, plane: ir.Value, pixels: ir.Value, places: ir.Value
    ) -> None:
        emitter, builder = Emitter(emitter.builder, SQUARE), emitter.builder
        table = builder.bitcast(emitter.pointer(places), WORD.as_pointer())
        offsets = (builder.load(emitter.offset(table, at)) for at in range(SQUARE))
        ends = (
            [emitter.offset(emitter.pointer(planes), at, plane) for at in range(SQUARE)],
            [emitter.offset(emitter.pointer(pixels), builder.sext(at, INDEX)) for at in offsets],
        )
        sources, targets = ends if to_pixels else ends[::-1]
        rows = transposed(emitter, [emitter.load(source) for source in sources])
        for row, target in zip(rows, targets, strict=True):
            emitter.store(row, target)

    return move


_to_pixels, _to_planes = _square_mover(to_pixels=True), _square_mover(to_pixels=False)


@inlined
def transpose(
    channels: int, count: int, planes: int, plane: int, pixels: int, places: int, to_pixels: int
) -> None:
    """Copy `count` pixels. Planes are `plane` apart, and `places` has each pixel's int32 offset."""
    if min(channels, count) < SQUARE:
        for channel in range(channels):
            for at in range(count):
                a, b = planes + channel * plane + at, pixels + read_index(places + at) + channel
                write(b if to_pixels else a, read(a if to_pixels else b))
        return
    for strip in range(0, count, _STRIP):
        for top in range(0, channels, SQUARE):
            channel = min(top, channels - SQUARE)  # A last square overlaps the one before.
            for left in range(strip, min(strip + _STRIP, count), SQUARE):
                at = min(left, count - SQUARE)
                if to_pixels:
                    _to_pixels(planes + channel * plane + at, plane, pixels + channel, places + at)
                else:
                    _to_planes(planes + channel * plane + at, plane, pixels + channel, places + at)
