"""Matching stored weights to a model's parameters by name, for `tapeloom.load_weights`."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "LoadWeights": tl.Lazy(f"{__name__}.matching:load_weights"),
    }
