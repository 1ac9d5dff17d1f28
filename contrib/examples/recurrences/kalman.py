"""The filter of Kalman (1960) and its likelihood. An observation with a NaN is a gap."""

import numpy as np

import tapeloom as tl

LOSS = "value"


def build(states: int = 4, sensors: int = 2, **options: object) -> tl.Model:
    """Return a model from observations, (batch, time, sensors), to negative log-likelihoods."""
    observations = tl.Input("observations", ("batch", "time", sensors))
    a = tl.Parameter((states, states), 0.9 * np.eye(states), name="transition")
    h = tl.Parameter((sensors, states), tl.initializers.Uniform(-1, 1), name="sensing")
    q = np.diag(np.exp(tl.Parameter((states,), -2.0, name="log_process_noise")))
    r = np.diag(np.exp(tl.Parameter((sensors,), -1.0, name="log_sensor_noise")))

    def step(state, y):
        x, p = state
        x, p = x @ a.T, a @ p @ a.T + q
        error, s = y - x @ h.T, h @ p @ h.T + r
        precision = np.linalg.inv(s)
        gain = p @ h.T @ precision
        distance = np.einsum("bi,bij,bj->b", error, precision, error)
        surprise = (distance + np.linalg.slogdet(s)[1] + sensors * np.log(2 * np.pi)) / 2
        gap = np.isnan(y).any(1)
        x = np.where(gap[:, None], x, x + np.einsum("bij,bj->bi", gain, error))
        p = np.where(gap[:, None, None], p, p - gain @ (h @ p))
        return (x, p), np.where(gap, 0, surprise)

    _, surprises = tl.scan(step, (np.zeros(states), np.eye(states)), observations)
    return tl.Model(observations, surprises, **options)


def data(rows: int, time: int, sensors: int = 2) -> tuple[dict[str, np.ndarray], None]:
    """Return noisy waves, with a tenth of the times missing."""
    random = np.random.default_rng(0)
    waves = np.sin(np.arange(time)[:, None] / 5 + random.uniform(0, 6, (rows, 1, sensors)))
    gaps = random.random((rows, time, 1)) < 0.1
    return {"observations": np.where(gaps, np.nan, random.normal(waves, 0.5))}, None
