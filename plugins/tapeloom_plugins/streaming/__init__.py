"""Deciding whether a graph can run in chunks of time, and rewriting it so that it does."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {"plan_streaming": tl.Lazy(f"{__name__}.planning:plan_streaming")}
