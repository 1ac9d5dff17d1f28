"""Deciding whether a graph can run in chunks of time, and rewriting it so that it does."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "Stream": tl.Lazy(f"{__name__}.stream:Stream"),
        "CarriedState": tl.Lazy(f"{__name__}.carried_state:CarriedState"),
    }
