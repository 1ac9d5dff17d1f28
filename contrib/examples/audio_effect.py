"""Copy a distortion pedal with an LSTM, from recordings of what went in and what came out.

    python contrib/examples/audio_effect.py

It needs only the base install. The pedal is made up: a clipper, then a low-pass filter.
"""

import argparse

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tapeloom as tl

WARM_UP = 100  # Samples for which the state settles from zeros, before any is scored.


def record(random: np.random.Generator, samples: int) -> tuple[tl.Array, tl.Array]:
    """Return a chord before and after the pedal, each as (samples, 1)."""
    phases = np.outer(np.arange(samples), random.uniform(0.02, 0.3, 3)) + random.uniform(0, 6, 3)
    dry = np.sin(phases) @ random.uniform(0, 0.33, 3)
    wet = np.convolve(np.tanh(5 * dry), 0.2 * 0.8 ** np.arange(40))[:samples]
    return dry[:, None], wet[:, None]


def spectral_error(prediction: tl.Tensor, target: tl.Tensor) -> tl.Tensor:
    """Give each row's mean distance between log spectra, summed over three resolutions."""

    def log_spectra(sound: tl.Tensor, width: int) -> tl.Tensor:
        frames = sliding_window_view(sound[..., 0], width, axis=1)[:, :: width // 4]
        return np.log(abs(np.fft.rfft(frames * np.hanning(width))) + 0.01)

    gaps = (abs(log_spectra(prediction, n) - log_spectra(target, n)) for n in (16, 32, 64))
    return sum(gap.mean((1, 2), keepdims=True) for gap in gaps)


def main() -> None:
    """Train on streams, and print the error-to-signal ratio on a chord that it has not heard."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs
    random = np.random.default_rng(0)
    dry, wet = zip(*(record(random, 2000) for _ in range(64)), strict=True)
    power = float(np.mean(np.square(wet)))

    def loss(prediction: tl.Tensor, target: tl.Tensor) -> tl.Tensor:
        """Give each sample's error-to-signal ratio, plus a term that minds quiet overtones."""
        return (prediction - target) ** 2 / power + 0.01 * spectral_error(prediction, target)

    x = tl.Input("x", ("batch", "time", 1))
    model = tl.Model(x, x + tl.layers.Dense(1)(tl.layers.LSTM(16)(x)))
    streams = tl.sources.Streams(dry, wet, warm_up=WARM_UP, streams=8, interval=100, shuffle=True)
    tl.Trainer(model, loss, tl.optimizers.Adam(0.01), clip_norm=1.0).fit(streams, max_epochs=epochs)

    played, heard = record(random, 4000)
    error = model.stream().feed(played[None])[0] - heard
    print(f"Error-to-signal ratio: {np.mean(error**2) / np.mean(heard**2):.3%}")


if __name__ == "__main__":
    main()
