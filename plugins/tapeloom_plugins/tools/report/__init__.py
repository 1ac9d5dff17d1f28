"""One HTML page about a run."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_tasks() -> dict[str, tl.Lazy]:
    return {"write_report": tl.Lazy(f"{__name__}.page:write_report")}


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {"report": tl.Lazy(f"{__name__}.command:report")}
