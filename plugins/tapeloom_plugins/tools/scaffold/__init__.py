"""`tapeloom new-plugin`, which writes a working plugin package to start from."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {"new-plugin": tl.Lazy(f"{__name__}.command:new_plugin")}
