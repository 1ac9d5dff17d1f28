"""A causal convolution and a GRU that train on streams, then run in ONNX Runtime frame by frame.

    python contrib/examples/streaming_denoiser.py

It needs the `onnx` extra and `onnxruntime`. The data is made up: a wandering tone in noise.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import tapeloom as tl


def recording(length: int, seed: int) -> tuple[tl.Array, tl.Array]:
    """Return a noisy tone and the clean one, each (time, 1)."""
    random, time = np.random.default_rng(seed), np.arange(length)
    pitch = 0.2 + 0.1 * np.sin(time / 300 + random.uniform(0, 6))
    clean = np.sin(np.cumsum(pitch))[:, None].astype("float32")
    return clean + 0.5 * random.standard_normal(clean.shape, "float32"), clean


def denoiser() -> tl.Model:
    """Return a model from (batch, time, 1) to the same shape, which never looks ahead."""
    x = tl.Input("noisy", ("batch", "time", 1))
    features = x.swapaxes(1, 2)
    for dilation in (1, 4):
        features = np.tanh(tl.layers.Conv1d(16, 4, padding="causal", dilation=dilation)(features))
    return tl.Model(x, {"clean": tl.layers.Dense(1)(tl.layers.GRU(32)(features.swapaxes(1, 2)))})


def frame_by_frame(path: Path, noisy: tl.Array) -> tl.Array:
    """Run the file as a device would: zeros for the state, then what the last call gave."""
    session = onnxruntime.InferenceSession(path)
    ports = [port for port in session.get_inputs() if port.name != "noisy"]
    state = {port.name: np.zeros((1, *port.shape[1:]), "float32") for port in ports}
    wanted, frames = ["clean", *(f"{name}.next" for name in state)], []
    for frame in noisy:
        clean, *following = session.run(wanted, {"noisy": frame[None, None], **state})
        state = dict(zip(state, following, strict=True))
        frames.append(clean[0, 0])
    return np.array(frames)


def main() -> None:
    """Train, export, and compare the file's frames with the clean tone and with `predict`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    model = denoiser()
    streams = tl.sources.Streams(*recording(100_000, seed=0), streams=16, interval=50)
    tl.Trainer(model, "mse", tl.optimizers.Adam(lr=0.005)).fit(streams, max_steps=steps)

    noisy, clean = recording(2000, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        tl.save(model, Path(folder, "denoiser.onnx"), state=True)
        frames = frame_by_frame(Path(folder, "denoiser.onnx"), noisy)
    gap = np.abs(frames - model.predict(noisy[None])[0]).max()
    print(f"error before: {np.mean((noisy - clean) ** 2):.3f}")
    print(f"error after: {np.mean((frames - clean) ** 2):.3f}")
    print(f"largest difference from predict: {gap:.1e}")


if __name__ == "__main__":
    main()
