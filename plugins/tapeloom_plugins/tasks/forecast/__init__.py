"""Forecasting: small networks blended with ridge regression, from arrays or tables.

These words have one meaning throughout the package:

- A *track* is a series after cleaning: in time order, with one *slot* (an index) for each step.
- An *origin* is the slot of a forecast's first step. The *window* is the slots just before it,
  which the model reads, and the *horizon* is the slots from it on, which the model predicts.
- A *pair* is a window with its horizon: one example to train or validate on.
- The *level* is the mean of a window's last season, and the *spread* is the window's mean distance
  from it. The model predicts *departures* from the level, in units of the spread.
- A track's *split* is its first slot that is kept for validation.
"""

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
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "shareable_forecast": tl.Lazy(f"{__name__}.reporting:shareable"),
        "whole_task_forecast": tl.Lazy(f"{__name__}.whole_task.ensemble:write"),
    }


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {"forecast": tl.Lazy(f"{__name__}.commands:forecast")}
