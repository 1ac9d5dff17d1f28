"""Showing histories, summaries and other small tables, as text and as HTML."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "show_history": tl.Lazy(f"{__name__}.views:show_history"),
        "show_profile": tl.Lazy(f"{__name__}.views:show_profile"),
        "show_summary": tl.Lazy(f"{__name__}.views:show_summary"),
    }
