"""SGD and Adam."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_optimizers() -> dict[str, tl.Lazy]:
    return {
        "SGD": tl.Lazy(f"{__name__}.sgd:SGD"),
        "Adam": tl.Lazy(f"{__name__}.adam:Adam"),
        "AdamW": tl.Lazy(f"{__name__}.adam:AdamW"),
    }
