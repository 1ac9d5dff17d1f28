"""Depthwise convolution, on a *bundle* of `SQUARE` channels at a time.

A bundle's channels are interleaved, so that one vector holds one element of each. Every stride and
dilation is then a matter of offsets, and no sum runs across a vector.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tapeloom_plugins.backends.numba.blocks.compiling import inlined
from tapeloom_plugins.backends.numba.blocks.emitting import INDEX, WORD, Emitter, instructions
from tapeloom_plugins.backends.numba.blocks.formulas import apply
from tapeloom_plugins.backends.numba.blocks.memory import clear, read, write
from tapeloom_plugins.backends.numba.blocks.programs import kernel
from tapeloom_plugins.backends.numba.blocks.tiles import SQUARE, transposed


def _listed(emitter: Emitter, table: Any, index: Any) -> Any:
    words = emitter.builder.bitcast(emitter.pointer(table), WORD.as_pointer())
    return emitter.builder.sext(emitter.builder.load(emitter.offset(words, index)), INDEX)


def _squares(emitter: Emitter, count: Any, carried: list[Any]) -> Iterator[list[Any]]:
    """Yield the indices in a loop that takes `SQUARE` at a time, and may run past `count`."""
    builder = emitter.builder
    with emitter.loop(INDEX(0), builder.add(count, INDEX(SQUARE - 1)), SQUARE, carried) as first:
        yield [builder.add(first, INDEX(at)) for at in range(SQUARE)]


def _mover(into_bundle: bool) -> Any:
    @instructions()
    def move(emitter: Emitter, plane: Any, planes: Any, bundle: Any, places: Any) -> None:
        builder, emitter = emitter.builder, Emitter(emitter.builder, SQUARE)
        last = builder.sub(plane, INDEX(SQUARE))
        for first, *_ in _squares(emitter, plane, []):
            start = builder.select(builder.icmp_signed("<", first, last), first, last)
            row = emitter.offset(emitter.pointer(planes), start)
            rows = [emitter.offset(row, at, plane) for at in range(SQUARE)]
            offsets = (
                _listed(emitter, places, builder.add(start, INDEX(at))) for at in range(SQUARE)
            )
            vectors = [emitter.offset(emitter.pointer(bundle), offset) for offset in offsets]
            sources, targets = (rows, vectors) if into_bundle else (vectors, rows)
            values = transposed(emitter, list(map(emitter.load, sources)))
            for value, target in zip(values, targets, strict=True):
                emitter.store(value, target)

    return move


_interleave, _separate = _mover(into_bundle=True), _mover(into_bundle=False)
"""Copy between planes of at least `SQUARE` elements, and each element's place in a bundle."""


@instructions()
def _respond(
    emitter: Emitter, positions: Any, origins: Any, taps: Any, offsets: Any,
    image: Any, weights: Any, responses: Any,
) -> None:  # fmt: skip
    """Fill the responses. The bias is the vector after the weights."""
    emitter = Emitter(emitter.builder, SQUARE)
    image, weights, responses = map(emitter.pointer, (image, weights, responses))
    for indices in _squares(emitter, positions, []):
        windows = [emitter.offset(image, _listed(emitter, origins, at)) for at in indices]
        sums = [emitter.load(emitter.offset(weights, taps, SQUARE))] * SQUARE
        with emitter.loop(INDEX(0), taps, 1, sums) as tap:
            weight = emitter.load(emitter.offset(weights, tap, SQUARE))
            offset = _listed(emitter, offsets, tap)
            for at, window in enumerate(windows):
                element = emitter.load(emitter.offset(window, offset))
                sums[at] = emitter.math("fmuladd", weight, element, sums[at])
        for at, total in zip(indices, sums, strict=True):
            emitter.store(total, emitter.offset(responses, at, SQUARE))


def _going_back(to_weights: bool) -> Any:
    @instructions()
    def go_back(
        emitter: Emitter, positions: Any, origins: Any, taps: Any, offsets: Any,
        image: Any, weights: Any, errors: Any,
    ) -> None:  # fmt: skip
        builder, emitter = emitter.builder, Emitter(emitter.builder, SQUARE)
        image, weights, errors = map(emitter.pointer, (image, weights, errors))

        def add(terms: list[Any], total: Any) -> None:
            while len(terms) > 1:
                terms = list(map(builder.fadd, terms[::2], terms[1::2]))
            emitter.store(builder.fadd(emitter.load(total), terms[0]), total)

        for indices in _squares(emitter, positions, []):
            windows = [emitter.offset(image, _listed(emitter, origins, at)) for at in indices]
            found = [emitter.load(emitter.offset(errors, at, SQUARE)) for at in indices]
            if to_weights:
                add(found, emitter.offset(weights, taps, SQUARE))
            with emitter.loop(INDEX(0), taps, 1, []) as tap:
                weight, offset = (
                    emitter.offset(weights, tap, SQUARE),
                    _listed(emitter, offsets, tap),
                )
                pairs = list(zip(found, (emitter.offset(w, offset) for w in windows), strict=True))
                if to_weights:
                    add(
                        [builder.fmul(e, emitter.load(x), flags=["contract"]) for e, x in pairs],
                        weight,
                    )
                else:
                    factor = emitter.load(weight)
                    for error, x in pairs:
                        emitter.store(emitter.math("fmuladd", factor, error, emitter.load(x)), x)

    return go_back


_add_to_weights, _add_to_image = _going_back(to_weights=True), _going_back(to_weights=False)
"""Add the errors' share to the gradient of the weights and the bias, or to that of the image."""


class Job(NamedTuple):
    """One thread's bundles. An address of 0 leaves out the work that would need it."""

    first: int  # A channel, like `end`. A last bundle that would be too short starts sooner.
    end: int
    channels: int
    samples: int
    plane: int
    padded: int  # Floats in the bundle of a padded image.
    positions: int
    taps: int
    places: int  # Tables of int32 offsets: each element's in the bundle of an image,
    origins: int  # each window's there,
    offsets: int  # each tap's in a window,
    in_order: int  # and each position's in the bundle of the responses.
    images: int
    responses: int
    weights: int
    bias: int
    image: int  # Room for bundles.
    response: int
    filters: int  # Room for the weights and the bias, and then for their gradients.
    formula: int  # The activation or, going back, the gradient before it.
    errors: int = 0
    chained: int = 0  # Room for the formula's results.
    gradient: int = 0  # Room for a bundle.
    image_gradients: int = 0
    weight_gradients: int = 0
    bias_gradients: int = 0


@inlined
def _take_filters(job: Job, channel: int) -> None:
    for lane in range(SQUARE):
        for tap in range(job.taps):
            weight = read(job.weights + (channel + lane) * job.taps + tap)
            write(job.filters + tap * SQUARE + lane, weight)
        bias = read(job.bias + channel + lane) if job.bias else 0.0
        write(job.filters + job.taps * SQUARE + lane, bias)


@kernel
def forward(job: Job) -> None:
    """Fill the responses."""
    plane, positions, window = job.plane, job.positions, (job.origins, job.taps, job.offsets)
    clear(job.image, job.padded)
    for wanted in range(job.first, job.end, SQUARE):
        channel = min(wanted, job.channels - SQUARE)
        _take_filters(job, channel)
        for at in range(channel, job.samples * job.channels, job.channels):
            _interleave(plane, job.images + at * plane, job.image, job.places)
            _respond(positions, *window, job.image, job.filters, job.response)
            if job.formula:
                apply(job.formula, positions * SQUARE, job.response, job.response, 0, 0, 0)
            _separate(positions, job.responses + at * positions, job.response, job.in_order)


@kernel
def backward(job: Job) -> None:
    """Fill the gradients."""
    plane, positions, window = job.plane, job.positions, (job.origins, job.taps, job.offsets)
    sums = job.filters + (job.taps + 1) * SQUARE
    clear(job.image, job.padded)
    clear(job.response + positions * SQUARE, SQUARE * SQUARE)
    for wanted in range(job.first, job.end, SQUARE):
        channel = min(wanted, job.channels - SQUARE)
        _take_filters(job, channel)
        clear(sums, (job.taps + 1) * SQUARE)
        for at in range(channel, job.samples * job.channels, job.channels):
            errors = job.errors + at * positions
            if job.formula:
                outputs = job.responses + at * positions
                apply(job.formula, positions * SQUARE, errors, outputs, job.chained, 0, 0)
                errors = job.chained
            _interleave(positions, errors, job.response, job.in_order)
            if job.weight_gradients or job.bias_gradients:
                _interleave(plane, job.images + at * plane, job.image, job.places)
                _add_to_weights(positions, *window, job.image, sums, job.response)
            if job.image_gradients:
                clear(job.gradient, job.padded)
                _add_to_image(positions, *window, job.gradient, job.filters, job.response)
                _separate(plane, job.image_gradients + at * plane, job.gradient, job.places)
        for lane in range(SQUARE):
            for tap in range(job.taps if job.weight_gradients else 0):
                total = read(sums + tap * SQUARE + lane)
                write(job.weight_gradients + (channel + lane) * job.taps + tap, total)
            if job.bias_gradients:
                write(job.bias_gradients + channel + lane, read(sums + job.taps * SQUARE + lane))
