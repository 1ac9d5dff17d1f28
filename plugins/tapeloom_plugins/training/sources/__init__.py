"""Sources of batches: long sequences as parallel streams, for truncated BPTT."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_sources() -> dict[str, tl.Lazy]:
    return {"Streams": tl.Lazy(f"{__name__}.streams:Streams")}
