"""Run folders: numbered checkpoints and a history."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_callbacks() -> dict[str, tl.Lazy]:
    return {
        "Checkpoints": tl.Lazy(f"{__name__}.checkpoints:Checkpoints"),
    }


@tl.hookimpl
def tapeloom_serializers() -> dict[str, tl.Lazy]:
    return {
        "RunFolder": tl.Lazy(f"{__name__}.folder:RunFolder"),
    }


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "ProtectCheckpoints": tl.Lazy(f"{__name__}.outputs:protect_checkpoints"),
    }
