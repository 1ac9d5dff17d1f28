"""Operators, indexing and NumPy's functions on tensors, each wired from ordinary layers."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {"TensorMaths": tl.Lazy(f"{__name__}.dispatch:wire")}
