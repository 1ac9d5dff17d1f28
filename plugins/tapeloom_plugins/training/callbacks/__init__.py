"""Conveniences for `fit`. This plugin also brings the loop itself, from the folder `fitting`."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_callbacks() -> dict[str, tl.Lazy]:
    return {
        "EarlyStopping": tl.Lazy(f"{__name__}.early_stopping:EarlyStopping"),
        "WeightAveraging": tl.Lazy(f"{__name__}.averaging:WeightAveraging"),
        "ProgressBar": tl.Lazy(f"{__name__}.progress_bar:ProgressBar"),
        "Cancellation": tl.Lazy(f"{__name__}.cancellation:Cancellation"),
    }


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "Restore": tl.Lazy("tapeloom_plugins.training.fitting.restoring:restore"),
        "RunLoop": tl.Lazy("tapeloom_plugins.training.fitting.loop:run_loop"),
    }
