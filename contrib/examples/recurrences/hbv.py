"""HBV, Bergström (1976), with each basin's parameters from a network, as in Feng et al. (2022)."""

import numpy as np

import tapeloom as tl

LOSS = "mse"
ATTRIBUTES = 8
NAMES = ("tt", "cfmax", "cfr", "cwh", "fc", "beta", "lp", "perc", "uzl", "k0", "k1", "k2")
LOW = np.array([-2.5, 0.5, 0, 0, 50, 1, 0.2, 0, 0, 0.05, 0.01, 0.001])
HIGH = np.array([2.5, 10, 0.1, 0.2, 500, 6, 1, 5, 20, 0.9, 0.5, 0.2])


def build(**options: object) -> tl.Model:
    """Return a model from daily weather, (batch, time), and each basin's attributes to its flow."""
    weather = [tl.Input(name, ("batch", "time")) for name in ("rain", "warmth", "evaporation")]
    basin = tl.Input("basin", ("batch", ATTRIBUTES))
    hidden = tl.layers.Dense(32, "tanh")(basin, name="hidden")
    shares = tl.layers.Dense(len(LOW), "sigmoid")(hidden, name="shares")
    flow = runoff(weather, (LOW + (HIGH - LOW) * shares).T)
    return tl.Model([*weather, basin], flow, **options)


def runoff(weather: list[tl.Tensor], parameters: list[tl.Tensor]) -> tl.Tensor:
    """Return the daily flow from (rain, warmth, evaporation), for the parameters in `NAMES`."""
    tt, cfmax, cfr, cwh, fc, beta, lp, perc, uzl, k0, k1, k2 = parameters

    def step(state, now):
        (snow, water, soil, upper, lower), (p, t, e) = state, now
        snow = snow + np.where(t < tt, p, 0)
        melt = np.minimum(cfmax * np.maximum(t - tt, 0), snow)
        frozen = np.minimum(cfr * cfmax * np.maximum(tt - t, 0), water)
        snow, water = snow - melt + frozen, water + melt - frozen
        drained = np.maximum(water - cwh * snow, 0)
        inflow = np.where(t < tt, 0, p) + drained
        recharge = inflow * np.minimum(soil / fc, 1) ** beta
        soil = soil + inflow - recharge
        excess = np.maximum(soil - fc, 0)
        soil = soil - excess - e * np.minimum(soil / (lp * fc), 1)
        upper = upper + recharge + excess
        percolation = np.minimum(upper, perc)
        upper, lower = upper - percolation, lower + percolation
        q0 = k0 * np.maximum(upper - uzl, 0)
        q1, q2 = k1 * (upper - q0), k2 * lower
        return (snow, water - drained, soil, upper - q0 - q1, lower - q2), q0 + q1 + q2

    return tl.scan(step, (0.0, 0.0, fc / 2, 1.0, 10.0), weather)[1]


def data(rows: int, time: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return weather with snowy winters, and the flow from a linear reservoir."""
    random, season = np.random.default_rng(0), np.tile(np.cos(np.arange(time) / 58), (rows, 1))
    inputs = {
        "rain": random.gamma(0.4, 10, (rows, time)),
        "warmth": random.normal(8 - 10 * season, 4),
        "evaporation": 1.8 - 1.5 * season,
        "basin": random.standard_normal((rows, ATTRIBUTES)),
    }
    flow = [np.convolve(days, 0.1 * 0.8 ** np.arange(30))[:time] for days in inputs["rain"]]
    return inputs, np.array(flow)
