"""Conveniences for `fit`."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_callbacks() -> dict[str, tl.Lazy]:
    return {
        "EarlyStopping": tl.Lazy(f"{__name__}.early_stopping:EarlyStopping"),
        "WeightAveraging": tl.Lazy(f"{__name__}.averaging:WeightAveraging"),
        "ProgressBar": tl.Lazy(f"{__name__}.progress_bar:ProgressBar"),
        "Cancellation": tl.Lazy(f"{__name__}.cancellation:Cancellation"),
    }
