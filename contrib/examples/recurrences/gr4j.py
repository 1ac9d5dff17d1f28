"""GR4J, Perrin, Michel and Andréassian (2003): a river's daily flow from two stores."""

import numpy as np

import tapeloom as tl

LOSS = "mse"
LONGEST = 4  # The largest x4, in days, that the unit hydrographs have room for.


def build(**options: object) -> tl.Model:
    """Return a model from rain and evaporation to flow, all (batch, time) and in mm a day."""
    weather = [tl.Input(name, ("batch", "time")) for name in ("rain", "evaporation")]
    x1 = tl.Parameter((), 350.0, name="x1", bounds=(10, 3000))  # The production store's capacity.
    x2 = tl.Parameter((), 0.5, name="x2", bounds=(-10, 10))  # The exchange with groundwater.
    x3 = tl.Parameter((), 90.0, name="x3", bounds=(10, 1000))  # The routing store's capacity.
    x4 = tl.Parameter((), 1.7, name="x4", bounds=(0.5, LONGEST))  # The unit hydrographs' time base.
    t = np.minimum(np.arange(2 * LONGEST + 1) / x4, 2)
    uh1 = np.diff(np.minimum(t[: LONGEST + 1], 1) ** 2.5)
    uh2 = np.diff(np.where(t < 1, t**2.5 / 2, 1 - (2 - t) ** 2.5 / 2))

    def delayed(line, inflow, hydrograph):
        return np.pad(line[:, 1:], ((0, 0), (0, 1))) + inflow[:, None] * hydrograph

    def step(state, now):
        (s, r, q9, q1), (p, e) = state, now
        pn, en = np.maximum(p - e, 0), np.maximum(e - p, 0)
        ps = x1 * (1 - (s / x1) ** 2) * np.tanh(pn / x1) / (1 + s / x1 * np.tanh(pn / x1))
        es = s * (2 - s / x1) * np.tanh(en / x1) / (1 + (1 - s / x1) * np.tanh(en / x1))
        s = s + ps - es
        percolation = s * (1 - (1 + (4 / 9 * s / x1) ** 4) ** -0.25)
        pr = percolation + pn - ps
        q9, q1 = delayed(q9, 0.9 * pr, uh1), delayed(q1, 0.1 * pr, uh2)
        exchange = x2 * (r / x3) ** 3.5
        r = np.maximum(r + q9[:, 0] + exchange, 0)
        qr = r * (1 - (1 + (r / x3) ** 4) ** -0.25)
        return (s - percolation, r - qr, q9, q1), qr + np.maximum(q1[:, 0] + exchange, 0)

    start = 0.6 * x1, 0.7 * x3, np.zeros(LONGEST), np.zeros(2 * LONGEST)
    return tl.Model(weather, tl.scan(step, start, weather)[1], **options)


def data(rows: int, time: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return showers, seasonal evaporation, and the flow from a linear reservoir."""
    rain = np.random.default_rng(0).gamma(0.4, 10, (rows, time))
    evaporation = np.tile(1.8 - 1.5 * np.cos(np.arange(time) / 58), (rows, 1))
    flow = [np.convolve(days, 0.1 * 0.8 ** np.arange(30))[:time] + 0.5 for days in rain]
    return {"rain": rain, "evaporation": evaporation}, np.array(flow)
