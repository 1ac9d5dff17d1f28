"""Constants, and layers that rearrange, cut, pad and index tensors."""

import tapeloom as tl

_LAYERS = {
    "sources": "Constant Shape Range",
    "arranging": "Identity Reshape Squeeze Unsqueeze Transpose Expand",
    "cutting": "Slice Split Windows",
    "padding": "Pad",
    "indexing": "Gather ScatterND",
}


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {
        name: tl.Lazy(f"{__name__}.{module}:{name}")
        for module, names in _LAYERS.items()
        for name in names.split()
    }
