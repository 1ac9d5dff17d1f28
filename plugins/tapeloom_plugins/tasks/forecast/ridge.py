"""Ridge regression from a window to the whole horizon, solved from sums over batches."""

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.windows import Windows, chunks, sample

_PENALTIES = np.logspace(-7, 1, 25)
_DECAYS = (0.0, 0.5, 1.0)
_MOST_PAIRS = 100_000
_OWN_WEIGHTS = _SHARED_WEIGHTS = 384


def fit_ridge(windows: Windows, origins: tl.Array) -> tl.Array:
    """Return W, (features, horizon), that minimises ‖Y - XW‖² + nλ·Σ lag^2d·‖W_lag‖².

    Older values are held back more, as in Litterman's prior. The penalty λ and the decay d are
    those with the least generalised cross-validation error (Golub, Heath and Wahba, 1979).

    In a very long window, neighbours among the older values share a weight. A group of k enters as
    its sum over √k, which keeps the penalty as it is and the system small.
    """
    origins = sample(origins, _MOST_PAIRS)
    window, features = windows.recipe.window, windows.ridge_inputs(origins[:1]).shape[1]
    older = max(0, window - _OWN_WEIGHTS)
    shared = np.linspace(0, older, min(older, _SHARED_WEIGHTS), endpoint=False).astype("int64")
    starts = np.concatenate([shared, np.arange(older, features)])
    sizes = np.diff(starts, append=features)
    count, width = len(origins), len(starts)
    gram, moments, energy = np.zeros((width, width)), np.zeros((width, windows.horizon)), 0.0
    for chunk in chunks(origins):
        inputs, targets = windows.ridge_inputs(chunk), windows.targets(chunk)
        if width < features:
            inputs = np.add.reduceat(inputs, starts, axis=1) / np.sqrt(sizes)
        gram += inputs.T @ inputs
        moments += inputs.T @ targets
        energy += float(np.square(targets).sum())

    lags = np.maximum(window - starts, 1.0)
    least, weights = np.inf, np.zeros_like(moments)
    for decay in _DECAYS:
        scale = lags[:, None] ** -decay
        spectrum, basis = np.linalg.eigh(scale * gram * scale.T)
        spectrum, rotated = spectrum.clip(0), basis.T @ (scale * moments)
        for penalty in _PENALTIES * count:
            inverse = 1 / (spectrum + penalty)
            explained = (inverse * (2 - spectrum * inverse)) @ np.square(rotated).sum(axis=1)
            freedom = 1 - min(spectrum @ inverse / count, 0.999)
            if (error := max(energy - explained, 0) / freedom**2) < least:
                least, weights = error, scale * (basis @ (inverse[:, None] * rotated))
    return np.repeat(weights / np.sqrt(sizes)[:, None], sizes, axis=0)
