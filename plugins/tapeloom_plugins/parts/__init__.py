"""Models as parts: wiring one into another, and taking a part out of one."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "WireModel": tl.Lazy(f"{__name__}.wiring:wire_model"),
        "CutModel": tl.Lazy(f"{__name__}.cutting:submodel"),
    }
