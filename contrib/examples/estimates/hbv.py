"""HBV on a snowy basin, calibrated on fifteen years and scored on the next fifteen.

The data is `01031500_05_model_output.txt` of CAMELS: Newman and others (2015), NCAR.
"""

import sys

import numpy as np
from recurrences import hbv

import tapeloom as tl

EARLY, LATE = slice(365, 5478), slice(5478, 10957)  # Days from 1980-10-01. A year fills the stores.


def fit(path: str) -> tuple[tl.tasks.Estimate, float]:
    """Return the estimates, and their Nash-Sutcliffe efficiency on the later years."""
    *series, flow = np.loadtxt(path, skiprows=1, usecols=(5, 7, 8, 11)).T[:, None]
    weather = dict(zip(("rain", "warmth", "evaporation"), series, strict=True))
    inputs = [tl.Input(name, ("batch", "time")) for name in weather]
    ranges = zip(hbv.NAMES, hbv.LOW, hbv.HIGH, strict=True)
    parameters = [tl.Parameter((), (a + b) / 2, name=name, bounds=(a, b)) for name, a, b in ranges]
    model = tl.Model(inputs, hbv.runoff(inputs, parameters))

    early = {name: values[:, : EARLY.stop] for name, values in weather.items()}
    scored = np.arange(EARLY.stop)[None] >= EARLY.start
    found = tl.tasks.estimate(model, "mse", (early, flow[:, : EARLY.stop], scored), restarts=7)
    errors = found.predict(weather) - flow
    return found, 1 - np.mean(errors[:, LATE] ** 2) / flow[:, LATE].var()


if __name__ == "__main__":
    print("{}\nEfficiency on the later years {:.4f}".format(*fit(sys.argv[1])))
