"""FSRS-6 on one person's reviews: the log in the tests of Open Spaced Repetition's py-fsrs."""

import csv
import datetime
import itertools
import sys

import numpy as np
from recurrences import fsrs

import tapeloom as tl


def read(path: str) -> dict[str, np.ndarray]:
    """Return each card's first grade, and the grades and days of its later reviews, padded."""
    cards = {}
    with open(path) as file:
        for row in csv.DictReader(file):
            time = datetime.datetime.fromisoformat(row["review_time"])
            cards.setdefault(row["card_id"], []).append((time, int(row["review_rating"])))
    lengths = np.array([len(reviews) - 1 for reviews in cards.values()])
    grades, days = (
        np.ones((len(cards), lengths.max() + 1), int),
        np.zeros((len(cards), lengths.max())),
    )
    for at, reviews in enumerate(map(sorted, cards.values())):
        grades[at, : len(reviews)] = [grade for _, grade in reviews]
        days[at, : len(reviews) - 1] = [(b[0] - a[0]).days for a, b in itertools.pairwise(reviews)]
    return {"first": grades[:, 0], "grades": grades[:, 1:], "days": days, "lengths": lengths}


def in_groups(reviews: dict[str, np.ndarray]) -> dict[str, list[np.ndarray]]:
    """Return ragged rows, padded only to a power of two, which saves most of the work."""
    ends = 2 ** np.ceil(np.log2(np.maximum(reviews["lengths"], 4))).astype(int)
    ragged = {
        k: [row[:end] for row, end in zip(reviews[k], ends, strict=True)]
        for k in ("grades", "days")
    }
    return reviews | ragged


if __name__ == "__main__":
    reviews = read(sys.argv[1])
    fit = tl.tasks.estimate(fsrs.build(), "value", (in_groups(reviews), None))
    print(f"{fit}\nMean log loss {fit.loss / (reviews['days'] >= 1).sum():.6f}")
