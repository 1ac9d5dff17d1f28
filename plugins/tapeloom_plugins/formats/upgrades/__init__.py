"""Running the migrators of layers and optimizers over a snapshot that an older version saved."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {"Upgrade": tl.Lazy(f"{__name__}.snapshot:upgrade")}
