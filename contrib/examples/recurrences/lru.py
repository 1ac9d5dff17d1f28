"""The linear recurrent unit of Orvieto et al. (2023): a complex, diagonal recurrence."""

import numpy as np

import tapeloom as tl

LOSS = "mse"


def build(width: int = 16, states: int = 64, **options: object) -> tl.Model:
    """Return a model from sequences, (batch, time, width), to others of that shape."""
    x, small = tl.Input("x", ("batch", "time", width)), tl.initializers.Uniform(-0.2, 0.2)
    nu = tl.Parameter((states,), tl.initializers.Uniform(-4, -1), name="log_decay")
    theta = tl.Parameter((states,), tl.initializers.Uniform(-3, 1), name="log_phase")
    b, c = (
        tl.Parameter(shape, small, name=f"{name}_real")
        + 1j * tl.Parameter(shape, small, name=f"{name}_imag")
        for name, shape in (("b", (width, states)), ("c", (states, width)))
    )
    eigenvalues = np.exp(-np.exp(nu) + 1j * np.exp(theta))
    gamma = np.sqrt(1 - abs(eigenvalues) ** 2)

    def step(h, u):
        h = eigenvalues * h + gamma * (u @ b)
        return h, (h @ c).real

    return tl.Model(x, tl.scan(step, np.zeros(states, complex), x)[1], **options)


def data(rows: int, time: int, width: int = 16) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return noise, and the same three steps later."""
    x = np.random.default_rng(0).standard_normal((rows, time + 3, width))
    return {"x": x[:, 3:]}, x[:, :-3]
