"""Learning-rate schedules."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_schedules() -> dict[str, tl.Lazy]:
    return {
        "Constant": tl.Lazy(f"{__name__}.factors:Constant"),
        "Step": tl.Lazy(f"{__name__}.factors:Step"),
        "Exponential": tl.Lazy(f"{__name__}.factors:Exponential"),
        "Linear": tl.Lazy(f"{__name__}.factors:Linear"),
        "Cosine": tl.Lazy(f"{__name__}.factors:Cosine"),
        "WarmUp": tl.Lazy(f"{__name__}.factors:WarmUp"),
        "ReduceOnPlateau": tl.Lazy(f"{__name__}.factors:ReduceOnPlateau"),
    }
