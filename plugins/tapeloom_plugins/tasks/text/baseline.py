"""A simple predictor to compare a model with."""

import numpy as np

import tapeloom as tl


def bigram_bits(training: tl.Array, validation: tl.Array, symbols: int) -> float:
    """Return the bits per character of p(b | a) = (count(a, b) + p(b)) / (count(a) + 1).

    Here p(b) is the frequency of b, with one added to every count.
    """
    singles = np.bincount(training[:-1], minlength=symbols)
    prior = (singles + 1) / (singles + 1).sum()
    seen, asked = (ids[:-1].astype(np.int64) * symbols + ids[1:] for ids in (training, validation))
    seen.sort()
    pairs = np.searchsorted(seen, asked, "right") - np.searchsorted(seen, asked, "left")
    chances = (pairs + prior[validation[1:]]) / (singles[validation[:-1]] + 1)
    return float(-np.log2(chances).mean())
