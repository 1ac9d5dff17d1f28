"""Running the migrators of layers and optimizers over a snapshot that an older version saved."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "upgrade_layers": tl.Lazy(f"{__name__}.layers:upgrade_layers"),
        "upgrade_logits": tl.Lazy(f"{__name__}.logits:upgrade_logits"),
        "upgrade_optimizer": tl.Lazy(f"{__name__}.optimizer:upgrade_optimizer"),
    }
