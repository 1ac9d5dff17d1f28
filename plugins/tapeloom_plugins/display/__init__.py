"""Showing histories, summaries and other small tables, as text and as HTML."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "Show": tl.Lazy(f"{__name__}.views:show"),
        "Summarise": tl.Lazy(f"{__name__}.summary:summarise"),
        "TimeNodes": tl.Lazy(f"{__name__}.profile:time_nodes"),
    }
