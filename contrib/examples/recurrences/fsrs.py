"""FSRS-6, by Open Spaced Repetition: how well a learner remembers a flash card."""

import numpy as np

import tapeloom as tl

LOSS = "value"
DEFAULTS = (
    *(0.212, 1.2931, 2.3065, 8.2956, 6.4133, 0.8334, 3.0194, 0.001, 1.8722, 0.1666, 0.796),
    *(1.4835, 0.0614, 0.2629, 1.6483, 0.6014, 1.8729, 0.5425, 0.0912, 0.0658, 0.1542),
)
LOW = (*[0.001] * 4, 1, *[0.001] * 3, 0, 0, *[0.001] * 4, 0, 0, 1, 0, 0, 0, 0.1)
HIGH = (*[100] * 4, 10, 4, 4, 0.75, 4.5, 0.8, 3.5, 5, 0.25, 0.9, 4, 1, 6, 2, 2, 0.8, 0.8)


def build(**options: object) -> tl.Model:
    """Return a model from each card's reviews to the sum of their log losses.

    A card has its `first` grade, from 1 (forgotten) to 4 (easy), and `lengths` later reviews. Each
    has a grade, and the whole days since the one before. One on the same day is not scored.
    """
    first, lengths = (tl.Input(name, ("batch",), "int64") for name in ("first", "lengths"))
    reviews = tl.Input("grades", ("batch", "time"), "int64"), tl.Input("days", ("batch", "time"))
    w = tl.Parameter((len(DEFAULTS),), np.array(DEFAULTS), name="w", bounds=(LOW, HIGH))

    def first_difficulty(g):
        return w[4] - np.exp(w[5] * (g - 1)) + 1

    def step(state, now):
        (s, d), (g, t) = state, now
        r = (1 + (0.9 ** (-1 / w[20]) - 1) * t / s) ** -w[20]
        bonus = np.where(g < 3, w[15], np.where(g > 3, w[16], 1))
        recalled = s * (
            1 + np.exp(w[8]) * (11 - d) * s ** -w[9] * np.expm1(w[10] * (1 - r)) * bonus
        )
        lapsed = w[11] * d ** -w[12] * ((s + 1) ** w[13] - 1) * np.exp(w[14] * (1 - r))
        lapsed = np.minimum(lapsed, s / np.exp(w[17] * w[18]))
        growth = np.exp(w[17] * (g - 3 + w[18])) * s ** -w[19]
        same_day = s * np.where(g > 2, np.maximum(growth, 1), growth)
        s = np.where(t < 1, same_day, np.where(g > 1, recalled, lapsed))
        d = w[7] * first_difficulty(4) + (1 - w[7]) * (d - w[6] * (g - 3) * (10 - d) / 9)
        log_loss = np.where(t < 1, 0, -np.log(np.where(g > 1, r, 1 - r)))
        return (np.maximum(s, 0.001), np.clip(d, 1, 10)), log_loss

    start = w[first - 1], np.clip(first_difficulty(first), 1, 10)
    _, log_losses = tl.scan(step, start, reviews, lengths=lengths)
    return tl.Model([first, *reviews, lengths], log_losses.sum(1), **options)


def data(rows: int, time: int) -> tuple[dict[str, np.ndarray], None]:
    """Return random reviews, between `time` / 2 and `time` for each card."""
    random = np.random.default_rng(0)
    grades = random.choice([1, 2, 3, 4], (rows, time + 1), p=[0.2, 0.1, 0.6, 0.1])
    days = np.floor(random.exponential(6, (rows, time)))
    lengths = random.integers(time // 2, time + 1, rows)
    return {"first": grades[:, 0], "grades": grades[:, 1:], "days": days, "lengths": lengths}, None
