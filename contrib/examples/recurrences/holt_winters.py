"""Additive Holt-Winters, Winters (1960): a level, a trend and a season, each smoothed."""

import numpy as np

import tapeloom as tl

LOSS = "mse"


def build(period: int = 12, **options: object) -> tl.Model:
    """Return a model from series, (batch, time), to each value's forecast from those before."""
    series = tl.Input("series", ("batch", "time"))
    alpha = tl.Parameter((), 0.3, name="alpha", bounds=(0, 1))
    beta = tl.Parameter((), 0.1, name="beta", bounds=(0, 1))
    gamma = tl.Parameter((), 0.2, name="gamma", bounds=(0, 1))
    first_seasons = tl.Parameter((period,), 0.0, name="seasons")

    def step(state, y):
        level, trend, seasons = state
        forecast = level + trend + seasons[:, 0]
        season = gamma * (y - level - trend) + (1 - gamma) * seasons[:, 0]
        new_level = alpha * (y - seasons[:, 0]) + (1 - alpha) * (level + trend)
        trend = beta * (new_level - level) + (1 - beta) * trend
        return (new_level, trend, np.concatenate([seasons[:, 1:], season[:, None]], 1)), forecast

    return tl.Model(series, tl.scan(step, (series[:, 0], 0.0, first_seasons), series)[1], **options)


def data(rows: int, time: int, period: int = 12) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return a random walk plus a season and noise."""
    steps, noise = np.random.default_rng(0).normal(0, 0.2, (2, rows, time))
    series = steps.cumsum(1) + np.sin(2 * np.pi * np.arange(time) / period) + noise
    return {"series": series}, series
