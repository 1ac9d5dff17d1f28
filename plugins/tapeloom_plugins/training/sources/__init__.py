"""Sources of batches: parallel streams for truncated BPTT, and sequences of different lengths."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_sources() -> dict[str, tl.Lazy]:
    return {"Streams": tl.Lazy(f"{__name__}.streams:Streams")}


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "AsSource": tl.Lazy(f"{__name__}.arrays:as_source"),
        "Parts": tl.Lazy(f"{__name__}.parts"),
        "PredictRagged": tl.Lazy(f"{__name__}.ragged:predict"),
        "Unmask": tl.Lazy(f"{__name__}.masked:unmask"),
    }
