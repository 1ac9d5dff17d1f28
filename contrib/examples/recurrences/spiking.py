"""Leaky integrate-and-fire neurons, with the surrogate gradient of Zenke and Ganguli (2018)."""

import numpy as np

import tapeloom as tl

LOSS = "mse"
CHANNELS = 16


def spike(u: tl.Tensor) -> tl.Tensor:
    """Return 1 where u > 0 and 0 elsewhere, with the slope 1 / (1 + 10 |u|)²."""
    smooth = u / (1 + 10 * abs(u))
    return (u > 0) + (smooth - tl.stop_gradient(smooth))


def build(units: int = 64, **options: object) -> tl.Model:
    """Return a model from spikes, (batch, time, channels), to a signal, (batch, time, 1)."""
    events = tl.Input("events", ("batch", "time", CHANNELS))
    decay = tl.Parameter((units,), 0.9, name="decay", bounds=(0, 1))

    def step(potential, current):
        potential = decay * potential + current
        fired = spike(potential - 1)
        return potential * (1 - tl.stop_gradient(fired)), fired

    _, spikes = tl.scan(step, np.zeros(units), tl.layers.Dense(units)(events, name="synapses"))
    return tl.Model(events, tl.layers.Dense(1)(spikes, name="readout"), **options)


def data(rows: int, time: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return random spikes whose rate follows a wave, and that rate."""
    random = np.random.default_rng(0)
    rate = 0.5 + 0.4 * np.sin(np.arange(time)[:, None] / 10 + random.uniform(0, 6, (rows, 1, 1)))
    return {"events": 1.0 * (random.random((rows, time, CHANNELS)) < rate)}, rate
