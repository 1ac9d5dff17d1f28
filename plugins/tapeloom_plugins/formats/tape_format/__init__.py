"""The `.tape` file: a msgpack stream with checksums."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_serializers() -> dict[str, tl.Lazy]:
    return {
        "Tape": tl.Lazy(f"{__name__}.serializer:TapeFile"),
    }
