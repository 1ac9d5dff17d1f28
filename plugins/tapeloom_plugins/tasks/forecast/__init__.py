"""Forecasting: a recurrent network averaged with ridge regression, from arrays or tables."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_tasks() -> dict[str, tl.Lazy]:
    return {
        "Forecaster": tl.Lazy(f"{__name__}.forecaster:Forecaster"),
        "Series": tl.Lazy(f"{__name__}.series:Series"),
    }


@tl.hookimpl
def tapeloom_losses() -> dict[str, tl.Lazy]:
    return {"Quantile": tl.Lazy(f"{__name__}.loss:Quantile")}


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {"forecast": tl.Lazy(f"{__name__}.commands:forecast")}
