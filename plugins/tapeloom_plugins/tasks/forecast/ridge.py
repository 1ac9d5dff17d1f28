"""Ridge regression from a window to the whole horizon, solved from sums over batches."""

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.windows import Windows, chunks, sample

_PENALTIES = np.logspace(-7, 1, 25)
_DECAYS = (0.0, 0.5, 1.0)
_MOST_PAIRS = 100_000


def fit_ridge(windows: Windows, origins: tl.Array) -> tl.Array:
    """Return W, (features, horizon), that minimises ‖Y - XW‖² + nλ·Σ lag^2d·‖W_lag‖².

    Older values are held back more, as in Litterman's prior. The penalty λ and the decay d are
    those with the least generalised cross-validation error (Golub, Heath and Wahba, 1979).
    """
    origins = sample(origins, _MOST_PAIRS)
    count, width = len(origins), windows.ridge_inputs(origins[:1]).shape[1]
    gram, moments, energy = np.zeros((width, width)), np.zeros((width, windows.horizon)), 0.0
    for chunk in chunks(origins):
        inputs, targets = windows.ridge_inputs(chunk), windows.targets(chunk)
        gram += inputs.T @ inputs
        moments += inputs.T @ targets
        energy += float(np.square(targets).sum())

    lags = np.ones(width)
    lags[: windows.recipe.window] = np.arange(windows.recipe.window, 0, -1)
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
    return weights
