"""Running a model in chunks in each of the three ways, and building causal models."""

import itertools

import numpy as np
import pytest

import tapeloom as tl
from tapeloom import layers

CHANNELS = 4


def swap(x):
    """Swap time and channels."""
    return layers.Transpose((0, 2, 1))(x)


def model_of(wire, **options):
    x = tl.Input("x", ("batch", "time", CHANNELS))
    return tl.Model(
        x, wire(layers.Dense(CHANNELS)(x)), threads=1, **{"backend": "numpy", **options}
    )


def wave(length=23, rows=2, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, length, CHANNELS), "float32")


def pieces(x, cuts):
    return [x[:, a:b] for a, b in itertools.pairwise(sorted({0, *cuts, x.shape[1]}))]


def streamed(stream, x, cuts):
    results = [
        stream.step(piece[:, 0])[:, None] if piece.shape[1] == 1 else stream.feed(piece)
        for piece in pieces(x, cuts)
    ]
    return np.concatenate(results, 1)


def exported(model, x, cuts, folder, **others):
    """Run the file in ONNX Runtime, with zeros for whatever state it asks for."""
    runtime = pytest.importorskip("onnxruntime")
    tl.save(model, folder / "model.onnx", state=True)
    session = runtime.InferenceSession(folder / "model.onnx")
    state = {
        port.name: np.zeros((len(x), *(n if type(n) is int else 0 for n in port.shape[1:])), "f")
        for port in session.get_inputs()
        if port.name not in ("x", *others)
    }
    results = []
    for piece in pieces(x, cuts):
        names = [session.get_outputs()[0].name, *(f"{name}.next" for name in state)]
        result, *following = session.run(names, {"x": piece, **others, **state})
        results.append(result)
        state = dict(zip(state, following, strict=True))
    return np.concatenate(results, 1)


def windowed_error(model, x, interval):
    """Return the mean error of windows with carried state against the whole sequence."""
    source = tl.sources.Streams(x[0], model.predict(x)[0], streams=1, interval=interval)
    return tl.Trainer(model, "mae").evaluate(source)["loss"]


def assert_refused(model, match, folder):
    x = wave(40, 1)
    source = tl.sources.Streams(x[0], x[0], streams=1, interval=10)
    attempts = [model.stream, lambda: tl.Trainer(model, "mse").evaluate(source)]
    if folder is not None:
        attempts.append(lambda: tl.save(model, folder / "model.onnx", state=True))
    for attempt in attempts:
        with pytest.raises(tl.UsageError, match=match):
            attempt()
