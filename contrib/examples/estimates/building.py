"""A heated building as one resistance and one capacity, from a start that is 450 times too small.

The data is Csaba Zagoni's `docs/tutorials/data/demo_data.csv`, in github.com/czagoni/darkgreybox.
"""

import sys

import numpy as np

import tapeloom as tl


def fit(path: str) -> tl.tasks.Estimate:
    """Return the least-squares estimates from the first four weeks."""
    power, inside, outside = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(1, 2, 3))[:672].T
    inputs = tl.Input("Ph", ("batch", "time")), tl.Input("Ta", ("batch", "time"))
    ci, ria = tl.Parameter((), 1.0, name="Ci"), tl.Parameter((), 1.0, name="Ria")

    def step(ti, now):
        ph, ta = now
        return ti + ((ta - ti) / ria + ph) / ci, ti

    model = tl.Model(inputs, tl.scan(step, inside[0], inputs)[1])
    return tl.tasks.estimate(model, "mse", ({"Ph": power[None], "Ta": outside[None]}, inside[None]))


if __name__ == "__main__":
    print(fit(sys.argv[1]))
