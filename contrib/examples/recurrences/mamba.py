"""The selective state space of Mamba, Gu and Dao (2023): the input sets each step's size."""

import numpy as np

import tapeloom as tl

LOSS = "mse"


def build(width: int = 64, states: int = 16, **options: object) -> tl.Model:
    """Return a model from sequences, (batch, time, width), to others of that shape."""
    x = tl.Input("x", ("batch", "time", width))
    rates = np.tile(np.arange(1, states + 1), (width, 1))
    a = -np.exp(tl.Parameter((width, states), np.log(rates), name="log_a"))
    d = tl.Parameter((width,), 1.0, name="d")
    deltas = np.logaddexp(tl.layers.Dense(width)(x, name="delta") - 3, 0)
    bs, cs = (tl.layers.Dense(states)(x, name=name) for name in "bc")

    def step(h, now):
        u, delta, b, c = now
        h = np.exp(delta[:, :, None] * a) * h + (delta * u)[:, :, None] * b[:, None]
        return h, np.einsum("bwn,bn->bw", h, c) + d * u

    return tl.Model(x, tl.scan(step, np.zeros((width, states)), (x, deltas, bs, cs))[1], **options)


def data(rows: int, time: int, width: int = 64) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return noise, and the same three steps later."""
    x = np.random.default_rng(0).standard_normal((rows, time + 3, width))
    return {"x": x[:, 3:]}, x[:, :-3]
