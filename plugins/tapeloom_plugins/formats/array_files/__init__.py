"""Weights as named arrays, in safetensors and npz files."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_serializers() -> dict[str, tl.Lazy]:
    return {
        "Npz": tl.Lazy(f"{__name__}.npz:NpzFile"),
        "Safetensors": tl.Lazy(f"{__name__}.safetensors:SafetensorsFile"),
    }
