"""Sources of batches: parallel streams for truncated BPTT, and sequences of different lengths."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_sources() -> dict[str, tl.Lazy]:
    return {"Streams": tl.Lazy(f"{__name__}.streams:Streams")}


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "ragged_source": tl.Lazy(f"{__name__}.ragged:ragged_source"),
        "ragged_parts": tl.Lazy(f"{__name__}.ragged:split"),
        "ragged_predict": tl.Lazy(f"{__name__}.ragged:predict"),
    }
