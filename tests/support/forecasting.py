"""Small series and quick forecasters."""

import numpy as np

import tapeloom as tl

HOURS = np.datetime64("2024-01-01T00") + np.arange(2000)


def wave(rows=240, seed=0, noise=0.2, period=12):
    steps = np.arange(rows)
    errors = np.random.default_rng(seed).normal(0, noise, rows)
    return 20 + 3 * np.sin(2 * np.pi * steps / period) + errors


def forecaster(horizon=3, **settings):
    small = {"window": 12, "units": 4, "backend": "numpy", "threads": 1}
    return tl.tasks.Forecaster(horizon, **small | settings)


def trained(data, horizon=3, steps=5, **settings):
    model = forecaster(horizon, **settings)
    model.fit(data, max_steps=steps)
    return model
