"""DeltaNet, Schlag, Irie and Schmidhuber (2021): a matrix memory that the delta rule corrects."""

import numpy as np

import tapeloom as tl

LOSS = "mse"


def build(width: int = 16, **options: object) -> tl.Model:
    """Return one head, from sequences, (batch, time, width), to others of that shape."""
    x = tl.Input("x", ("batch", "time", width))
    queries, keys, values = (tl.layers.Dense(width)(x, name=name) for name in "qkv")
    keys = keys / np.linalg.norm(keys, axis=-1, keepdims=True)
    rates = tl.layers.Dense(1, "sigmoid")(x, name="beta")

    def step(memory, now):
        q, k, v, beta = now
        error = v - np.einsum("bij,bj->bi", memory, k)
        memory = memory + np.einsum("bi,bj->bij", beta * error, k)
        return memory, np.einsum("bij,bj->bi", memory, q)

    _, y = tl.scan(step, np.zeros((width, width)), (queries, keys, values, rates))
    return tl.Model(x, y, **options)


def data(rows: int, time: int, width: int = 16) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return noise, and the same three steps later."""
    x = np.random.default_rng(0).standard_normal((rows, time + 3, width))
    return {"x": x[:, 3:]}, x[:, :-3]
