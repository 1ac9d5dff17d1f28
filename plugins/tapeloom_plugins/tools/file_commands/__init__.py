"""Commands that look at, time, check and convert files."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {
        name: tl.Lazy(f"{__name__}.{name}:{name}")
        for name in ("convert", "inspect", "profile", "verify")
    }
