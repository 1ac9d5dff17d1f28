"""The dot-product layer."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {
        "Dense": tl.Lazy(f"{__name__}.layer:Dense"),
    }
