"""Two cascaded tanks that overflow, as a grey box and as Forgione and Piga's (2021) neural model.

The data is `dataBenchmark.csv` by Schoukens, Mattsson, Wigren and Noël: doi:10.4121/12960104.
"""

import sys

import numpy as np

import tapeloom as tl


def grey_box() -> tl.Model:
    """Return Bernoulli's law for each tank. Some of the upper one's spill lands in the lower."""
    pump, first = tl.Input("pump", ("batch", "time")), tl.Input("first", ("batch",))
    k1, k2, k3, k4, spill = (
        tl.Parameter((), 0.2, name=name, bounds=(0, 2))
        for name in ("k1", "k2", "k3", "k4", "spill")
    )
    leak1, leak2, offset = (
        tl.Parameter((), 0.0, name=name) for name in ("leak1", "leak2", "offset")
    )
    start = tl.Parameter((), 5.0, name="start", bounds=(0, 10))

    def step(levels, u):
        upper, lower = levels
        filled = upper + k4 * u - k1 * np.sqrt(upper) - leak1 * upper
        inflow = k2 * np.sqrt(upper) + spill * np.maximum(filled - 10, 0)
        drained = lower + inflow - k3 * np.sqrt(lower) - leak2 * lower
        return (np.clip(filled, 0, 10), np.clip(drained, 0, 10 - offset)), lower + offset

    return tl.Model([pump, first], tl.scan(step, (start, first - offset), pump)[1])


def neural(seed: int = 0) -> tl.Model:
    """Return x₁' = NN(x₁, u) and x₂' = NN(x₁, x₂, u), each with 100 ReLUs, by Euler's method."""
    pump, first = tl.Input("pump", ("batch", "time")), tl.Input("first", ("batch",))

    def network(name, inputs):
        hidden = tl.layers.Dense(100, "relu")(np.stack(inputs, -1), name=f"{name}.hidden")
        return hidden @ tl.Parameter((100,), name=f"{name}.weight") / 100

    def step(levels, u):  # Volts are shifted and scaled to lie around 0.
        x1, x2 = levels
        return (x1 + network("upper", [x1, u]), x2 + network("lower", [x1, x2, u])), 5 + 2 * x2

    _, level = tl.scan(step, (0.0, (first - 5) / 2), pump - 3)
    model = tl.Model([pump, first], level, seed=seed)
    # The upper tank starts out leaky. From a state that never forgets, a fit to one long run fails.
    model.parameters["upper.weight"] = -0.4 * model.parameters["scan.upper.hidden.weight"][:, 0]
    return model


def fit(path: str, model: tl.Model, **options: int) -> tuple[tl.tasks.Estimate, float]:
    """Return the estimates, and the RMSE in volts of a free run on the test input."""
    u, u_test, y, y_test = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(4)).T[:, None]
    found = tl.tasks.estimate(model, "mse", ({"pump": u, "first": y[:, 0]}, y), **options)
    errors = found.predict({"pump": u_test, "first": y_test[:, 0]}) - y_test
    return found, np.sqrt(np.mean(errors**2))


if __name__ == "__main__":
    print("{}\nGrey box: {:.3f} V".format(*fit(sys.argv[1], grey_box())))
    print("Neural, by seed:", *(f"{fit(sys.argv[1], neural(n))[1]:.3f} V" for n in range(5)))
