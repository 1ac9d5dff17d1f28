import numpy as np
import pytest


@pytest.fixture
def shop():
    """Make rows whose `cost` and `size` follow from a number with gaps and a category."""
    pandas = pytest.importorskip("pandas")

    def make(rows=400, seed=0):
        random = np.random.default_rng(seed)
        length = random.uniform(1000, 2000, rows)
        colour = random.choice(["red", "green", "blue"], rows)
        length[random.random(rows) < 0.1] = np.nan
        cost = np.nan_to_num(length, nan=3000) + 800 * (colour == "red")
        size = np.where(cost > 2100, "large", "small")
        return pandas.DataFrame({"length": length, "colour": colour, "cost": cost, "size": size})

    return make
