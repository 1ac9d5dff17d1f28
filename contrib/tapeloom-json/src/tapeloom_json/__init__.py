"""Checkpoints as JSON that a person can read and a diff can show."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_serializers() -> dict[str, tl.Lazy]:
    return {"JSON": tl.Lazy(f"{__name__}.serializer:JSON")}
