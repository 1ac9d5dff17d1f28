"""GARCH(1, 1), Bollerslev (1986): the variance of a return follows the last shock."""

import numpy as np

import tapeloom as tl

LOSS = "value"


def build(**options: object) -> tl.Model:
    """Return a model from returns, (batch, time), to their negative log-likelihoods."""
    returns = tl.Input("returns", ("batch", "time"))
    mu = tl.Parameter((), 0.0, name="mu")
    omega = tl.Parameter((), 0.1, name="omega", bounds=(1e-9, np.inf))
    alpha = tl.Parameter((), 0.1, name="alpha", bounds=(0, 1))
    beta = tl.Parameter((), 0.7, name="beta", bounds=(0, 1))

    def step(variance, shock):
        return omega + alpha * shock + beta * variance, variance

    shocks = (returns - mu) ** 2
    _, variances = tl.scan(step, omega + (alpha + beta) * shocks.mean(1), shocks)
    return tl.Model(returns, (np.log(2 * np.pi * variances) + shocks / variances) / 2, **options)


def data(rows: int, time: int) -> tuple[dict[str, np.ndarray], None]:
    """Simulate returns with mu = 0, omega = 0.05, alpha = 0.15 and beta = 0.8."""
    returns, variance = np.random.default_rng(0).standard_normal((rows, time)), 1.0
    for now in returns.T:
        now *= np.sqrt(variance)
        variance = 0.05 + 0.15 * now**2 + 0.8 * variance
    return {"returns": returns}, None
