"""Models as parts: wiring one into another, and taking a part out of one."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "wire_model": tl.Lazy(f"{__name__}.wiring:wire_model"),
        "submodel": tl.Lazy(f"{__name__}.cutting:submodel"),
    }
