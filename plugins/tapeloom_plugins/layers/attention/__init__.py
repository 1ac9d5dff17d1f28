"""Attention."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {"MultiHeadAttention": tl.Lazy(f"{__name__}.layer:MultiHeadAttention")}
