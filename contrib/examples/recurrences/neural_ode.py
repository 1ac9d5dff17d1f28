"""A neural ODE, Chen et al. (2018), driven by a force and solved by classical Runge-Kutta."""

import numpy as np

import tapeloom as tl

LOSS = "mse"
DT = 0.1


def build(units: int = 32, **options: object) -> tl.Model:
    """Return a model from a start, (batch, 2), and forces, (batch, time, 1), to the path."""
    start, forces = tl.Input("start", ("batch", 2)), tl.Input("forces", ("batch", "time", 1))
    point = tl.Input("point", ("batch", 3))
    hidden = tl.layers.Dense(units, "tanh")(point, name="hidden")
    field = tl.Model(point, tl.layers.Dense(2)(hidden, name="slope"))

    def step(y, u):
        def f(y):
            return field(np.concatenate([y, u], 1))

        k1 = f(y)
        k2 = f(y + DT / 2 * k1)
        k3 = f(y + DT / 2 * k2)
        k4 = f(y + DT * k3)
        y = y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    return tl.Model([start, forces], tl.scan(step, start, forces)[1], **options)


def data(rows: int, time: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the angle and the speed of a damped pendulum under random pushes."""
    random = np.random.default_rng(0)
    path, forces = [random.standard_normal((rows, 2))], random.standard_normal((rows, time, 1))
    for force in forces[..., 0].T:
        angle, speed = path[-1].T
        path.append(path[-1] + DT * np.stack([speed, force - np.sin(angle) - speed / 2], 1))
    return {"start": path[0], "forces": forces}, np.stack(path[1:], 1)
