"""The `tapeloom` program, and what its commands share."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {"plugins": tl.Lazy(f"{__name__}.plugins:plugins")}
