"""Probabilities from logits, and making them no surer than held-out rows bear out.

Networks grow too sure of themselves long before they stop getting more rows right. Judged by its
log loss, a run would end at that point. So each round's logits are first scaled down as far as
suits the held-out rows (temperature scaling; Guo et al., 2017), and then judged by the Brier
score, which a few sure mistakes cannot dominate.
"""

import numpy as np

import tapeloom as tl

_FACTORS = 2 ** (-np.arange(13) / 3)  # From 1 down to 1/16.


def log_softmax(logits: tl.Array) -> tl.Array:
    """Return each row's log probabilities."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    result: tl.Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def log_loss(logits: tl.Array, classes: tl.Array, weights: tl.Array | None) -> float:
    """Return the mean of -ln p, where p is the probability of a row's own class."""
    losses = -log_softmax(logits)[np.arange(len(classes)), classes]
    return float(np.average(losses, weights=weights))


def brier_score(logits: tl.Array, classes: tl.Array, weights: tl.Array | None) -> float:
    """Return the mean squared distance from a row's probabilities to its one-hot class."""
    errors = np.exp(log_softmax(logits))
    errors[np.arange(len(classes)), classes] -= 1
    return float(np.average((errors**2).sum(axis=1), weights=weights))


def best_factor(logits: tl.Array, classes: tl.Array, weights: tl.Array | None) -> float:
    """Return the factor on the logits, at most 1, that gives the lowest log loss."""
    best, lowest = 1.0, np.inf
    for factor in _FACTORS.tolist():
        if (loss := log_loss(factor * logits, classes, weights)) >= lowest:
            break  # The loss is convex in the factor.
        best, lowest = factor, loss
    return best
