"""The GARCH benchmark of Fiorentini, Calzolari and Panattoni (1996).

The data is Bollerslev and Ghysels' daily DEM/GBP returns: `dem2gbp` in R's package fGarch.
"""

import sys

import numpy as np
from recurrences import garch

import tapeloom as tl


def fit(path: str, *, sandwich: bool = False) -> tl.tasks.Estimate:
    """Return the estimates of greatest likelihood."""
    returns = np.loadtxt(path, skiprows=1)
    return tl.tasks.estimate(garch.build(), "value", (returns[None], None), sandwich=sandwich)


if __name__ == "__main__":
    print(fit(sys.argv[1]), fit(sys.argv[1], sandwich=True), sep="\n\nWith the sandwich:\n")
