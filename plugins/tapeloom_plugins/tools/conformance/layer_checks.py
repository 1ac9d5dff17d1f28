"""Checks on how a layer runs. They serve for cells, composites, losses and activations too."""

from collections.abc import Callable

import numpy as np

import tapeloom as tl
from tapeloom.extend import describe
from tapeloom_plugins.tools.conformance.comparing import (
    ROUNDING,
    SINGLE_PRECISION,
    ConformanceError,
    difference,
    require,
    require_alike,
)
from tapeloom_plugins.tools.conformance.probe import Probe
from tapeloom_plugins.tools.conformance.rig import Arrays, Rig, by_name, is_differentiable, run
from tapeloom_plugins.tools.conformance.surroundings import other_backends, temporary_folder

_LARGE_SCALES = (10, 30, 100, 300, 1000)
"""Close enough together that at one of them, an exponential overflows float32 but not float64."""
_FITS_FLOAT32 = 1e30


def shapes_and_dtypes(rig: Rig) -> None:
    """Outputs have the shapes given at wiring and the model's precision, and are finite."""
    results = {}
    for dtype in ("float64", "float32"):
        results[dtype] = run(rig.model(dtype=dtype), rig.arrays(), training=False)
        for label, array in results[dtype].items():
            require(
                array.dtype.kind != "f" or array.dtype == dtype,
                f"In a {dtype} model, {label} is {array.dtype}. Return x.with_shape(...) from "
                "output, or use the dtype Spec.FLOAT.",
            )
            require(np.isfinite(array).all(), f"In a {dtype} model, {label} is not finite.")
    sizes = rig.sizes()
    for name, tensor in rig.wire()[1].items():
        shape = results["float64"][name].shape
        wired = [sizes[axis] if isinstance(axis, str) else axis for axis in tensor.shape]
        require(
            len(wired) == len(shape)
            and all(axis in (None, size) for axis, size in zip(wired, shape, strict=True)),
            f"{name} has shape {tensor.shape} when it is wired, but {shape} at the sizes {sizes}.",
        )
    message = "In float32, {} as in float64."
    require_alike(results["float32"], results["float64"], message, SINGLE_PRECISION)


def large_inputs(rig: Rig) -> None:
    """At large inputs, results are finite in float32 unless they truly are out of its range.

    The same run in float64 tells which they are. An input with a stated range keeps to it.
    """
    single, double = rig.model(dtype="float32"), rig.model()
    for scale in _LARGE_SCALES:
        arrays = {
            name: scale * array if isinstance(rig.drawn[name], tuple) else array
            for name, array in rig.arrays().items()
        }
        with np.errstate(all="ignore"):
            try:
                expected = run(double, arrays, training=False)
            except (ValueError, ArithmeticError):  # It refuses what is outside its domain.
                continue
            if not all((np.abs(a, dtype=float) < _FITS_FLOAT32).all() for a in expected.values()):
                continue
            got = run(single, arrays, training=False)
        for label, array in got.items():
            if (wrong := ~np.isfinite(array)).any():
                raise ConformanceError(
                    f"With inputs of about ±{scale}, {label} is {array[wrong][0]} in float32, "
                    f"where float64 gives {expected[label][wrong][0]:.6g}. Something on the way "
                    "overflows or underflows: keep the arguments of exp at or below 0, use "
                    "xp.logaddexp or xp.tanh, and keep divisors away from 0."
                )


def independent_rows(rig: Rig) -> None:
    """A cell gives each row of a batch what it would give that row alone."""
    model, arrays = rig.model(), rig.arrays()
    together = by_name(model, model.predict(arrays))
    for row in range(len(arrays["input_0"])):
        alone = by_name(model, model.predict({k: a[row : row + 1] for k, a in arrays.items()}))
        require_alike(
            alone,
            {name: array[row : row + 1] for name, array in together.items()},
            f"It mixes the rows of a batch: with row {row} alone, {{}} as among others. A step's "
            "arrays are (blocks, batch, units), so take sums and means along axis -1.",
            ROUNDING,
        )


def changing_batch_size(rig: Rig) -> None:
    """A model that has run at other sizes, and with other weights, acts as a new one does."""
    used = rig.model()
    tape = used.tape(training=False)
    for seed, (batch, length) in enumerate([(6, 7), (1, 4), (2, 5), (6, 7)]):
        arrays, new = rig.arrays(batch, length, seed), rig.model()
        used.parameters.flat[...] *= 0.9
        new.parameters.flat[...] = used.parameters.flat
        try:
            got, expected = run(used, arrays, tape=tape), run(new, arrays, training=False)
        except Exception as error:
            raise ConformanceError(
                f"At the sizes {rig.sizes(batch, length)}, it raises {error!r}."
            ) from error
        require_alike(
            got,
            expected,
            f"At batch size {batch}, after other sizes and weights, {{}} as in a new model. "
            "Keep nothing from one call for the next.",
            ROUNDING,
        )


def untouched_inputs(rig: Rig) -> None:
    """Inputs, parameters and output gradients are only read."""
    probe = Probe(lambda label: False)
    for training in (True, False):
        _run_on(probe, rig, training)
    if probe.written:
        raise ConformanceError(
            f"It writes to {probe.written[0]}. Other nodes read that too: work in call.scratch."
        )


def stale_arena(rig: Rig) -> None:
    """Results do not depend on what a buffer held before, since layers share memory."""
    for training in (True, False):
        clean = Probe(lambda label: False)
        expected = _run_on(clean, rig, training)
        if difference(_run_on(Probe(lambda label: True), rig, training), expected):
            for label in clean.labels:
                require_alike(
                    _run_on(Probe(label.__eq__), rig, training),
                    expected,
                    f"It relies on the old contents of {label}: with rubbish there, {{}}. "
                    "Fill all of it in place, with [...] = or out=, before reading it. An array "
                    "that is returned, or put in the buffer's place, is lost.",
                )
            raise ConformanceError("It relies on the old contents of several buffers together.")


def _run_on(probe: Probe, rig: Rig, training: bool) -> Arrays:
    model = rig.model()
    model.backend = probe
    return run(model, rig.arrays(), training=training) | probe.updates


def naming_randomness(check: Callable[[Rig], None], rig: Rig) -> None:
    """Run a check. If it fails and the layer never gives the same twice, report that instead."""
    try:
        check(rig)
    except ConformanceError:
        first, second = (_run_on(Probe(lambda label: False), rig, True) for _ in range(2))
        if all(np.isfinite(array).all() for array in first.values()):
            require_alike(
                second,
                first,
                "With the same seed, {}. It uses global randomness, or keeps state outside the "
                "call. Draw random numbers only from call.random, with stochastic = True.",
            )
        raise


def repeatability(rig: Rig) -> None:
    """The seed decides everything, and only a `stochastic` layer varies between passes."""
    first, second, arrays = rig.model(), rig.model(), rig.arrays()
    message = "With the same seed, {}. Draw random numbers only from the generator handed over."
    require_alike(dict(second.parameters), dict(first.parameters), message)
    require_alike(run(second, arrays), run(first, arrays), message)
    require_alike(second.predict(arrays), first.predict(arrays), message)
    if is_differentiable(first.graph) and not any(n.layer.stochastic for n in first.graph.nodes):
        tape = first.tape()
        expected = run(first, arrays, tape=tape)
        message = "In a second pass, {}. If it uses call.random, set stochastic = True."
        require_alike(run(first, arrays, tape=tape), expected, message)


def backends(rig: Rig) -> None:
    """Every installed backend gives what the layer's own code does."""
    arrays, reference = rig.arrays(), rig.model(dtype="float32")
    reseeded = reference.clone()
    reseeded.seed += 1
    # Backends need not draw the same noise, so a noisy layer is compared out of training.
    training = not difference(run(reseeded, arrays), run(reference, arrays))
    expected = run(reference, arrays, training=training)
    with other_backends() as names:
        for name in names:
            model, message = reference.clone(backend=name), f"On {name}, {{}} as on numpy."
            got = run(model, arrays, training=training)
            require_alike(got, expected, message, SINGLE_PRECISION)
            predicted = model.predict(arrays)
            require_alike(predicted, reference.predict(arrays), message, SINGLE_PRECISION)


def streaming(rig: Rig) -> None:
    """A sequence gives the same outputs in two chunks, with carried state, as it does whole."""
    model, arrays = rig.model(), rig.arrays()
    expected, stream = by_name(model, model.predict(arrays)), model.stream()
    for part in (slice(2), slice(2, None)):
        got = by_name(model, stream.feed({k: array[:, part] for k, array in arrays.items()}))
    ends = {k: a if a.shape == got[k].shape else a[:, 2:] for k, a in expected.items()}
    require_alike(got, ends, "In a second chunk, {} as in the whole sequence.", ROUNDING)


def save_and_load(rig: Rig) -> None:
    """A loaded model has the same layers, and gives the same bits."""
    model, arrays = rig.model(dtype="float32"), rig.arrays()
    with temporary_folder() as folder:
        tl.save(model, folder / "model.tape")
        loaded = tl.load(folder / "model.tape", backend="numpy", threads=1)
    saved, found = ([describe(node.layer) for node in m.graph.nodes] for m in (model, loaded))
    message = "After loading, {}. Only fields are saved, and they must survive a second __init__."
    require_alike(found, saved, message)
    require_alike(run(loaded, arrays), run(model, arrays), message)


def exact_resume(rig: Rig) -> None:
    """Training that is saved and loaded halfway gives the bits of an unbroken run."""

    def start() -> tl.Trainer:
        model = rig.model(rig.graph(shifted=True), dtype="float32")
        outputs = by_name(model, model.predict(rig.arrays()))
        return tl.Trainer(model, {k: "value" for k, a in outputs.items() if a.dtype.kind == "f"})

    def train(trainer: tl.Trainer, steps: range) -> dict[str, object]:
        losses = [trainer.step(rig.arrays(seed=step)) for step in steps]
        return {"the last loss": losses[-1], **trainer.model.parameters}

    expected, broken = train(start(), range(4)), start()
    train(broken, range(2))
    with temporary_folder() as folder:
        tl.save(broken, folder / "run.tape")
        resumed = tl.load_trainer(folder / "run.tape", backend="numpy", threads=1)
    require_alike(
        train(resumed, range(2, 4)),
        expected,
        "After a resume, {} as in an unbroken run. Keep what changes in a statistic parameter.",
    )
