"""Losses."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_losses() -> dict[str, tl.Lazy]:
    return {
        "CrossEntropy": tl.Lazy(f"{__name__}.classification:CrossEntropy"),
        "BinaryCrossEntropy": tl.Lazy(f"{__name__}.classification:BinaryCrossEntropy"),
        "MSE": tl.Lazy(f"{__name__}.regression:MSE"),
        "MAE": tl.Lazy(f"{__name__}.regression:MAE"),
        "Huber": tl.Lazy(f"{__name__}.regression:Huber"),
        "Value": tl.Lazy(f"{__name__}.regression:Value"),
    }
