"""Ridge regression from a window to the whole horizon, solved from sums over batches."""

from collections.abc import Iterable

import numpy as np

import tapeloom as tl

_PENALTIES = np.logspace(-7, 1, 25)
_DECAYS = (0.0, 0.5, 1.0)
_OWN_WEIGHTS = _SHARED_WEIGHTS = 384


def fit_ridge(
    batches: Iterable[tuple[tl.Array, tl.Array]], window: int, cautious: bool = True
) -> tl.Array:
    """Return W, (features, horizon), that minimises ‖Y - XW‖² + nλ·Σ lag^2d·‖W_lag‖².

    Each batch is (X, Y), and the first `window` columns of X are the values, oldest first.
    Older values are held back more, as in Litterman's prior. The penalty λ and the decay d are
    those with the least corrected AIC (Hurvich, Simonoff and Tsai, 1998). Unless `cautious`, it is
    generalised cross-validation, which fits exactly wherever there are fewer pairs than features.

    In a very long window, neighbours among the older values share a weight. A group of k enters as
    its sum over √k, which keeps the penalty as it is and the system small.
    """
    older = max(0, window - _OWN_WEIGHTS)
    shared = np.linspace(0, older, min(older, _SHARED_WEIGHTS), endpoint=False).astype("int64")
    count, energy, gram, moments = 0, 0.0, np.zeros(()), np.zeros(())
    for inputs, targets in batches:
        starts = np.concatenate([shared, np.arange(older, inputs.shape[1])])
        sizes = np.diff(starts, append=inputs.shape[1])
        if len(shared) < older:
            inputs = np.add.reduceat(inputs, starts, axis=1) / np.sqrt(sizes)
        gram, moments = gram + inputs.T @ inputs, moments + inputs.T @ targets
        count, energy = count + len(inputs), energy + float(np.square(targets).sum())

    lags = np.maximum(window - starts, 1.0)
    least, weights = np.inf, np.zeros_like(moments)
    for decay in _DECAYS:
        scale = lags[:, None] ** -decay
        spectrum, basis = np.linalg.eigh(scale * gram * scale.T)
        spectrum, rotated = spectrum.clip(0), basis.T @ (scale * moments)
        for penalty in _PENALTIES * count:
            inverse = 1 / (spectrum + penalty)
            explained = (inverse * (2 - spectrum * inverse)) @ np.square(rotated).sum(axis=1)
            freedom = spectrum @ inverse
            complexity = 2 * (freedom + 1) / max(count - freedom - 2, 1e-9)
            if not cautious:
                complexity = -2 * np.log(max(1 - freedom / count, 0.001))
            if (error := np.log(max(energy - explained, 1e-300)) + complexity) < least:
                least, weights = error, scale * (basis @ (inverse[:, None] * rotated))
    return np.repeat(weights / np.sqrt(sizes)[:, None], sizes, axis=0)
