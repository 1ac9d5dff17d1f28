"""Max, average and global pooling."""

import tapeloom as tl

_NAMES = (
    "MaxPool",
    "MaxPool1d",
    "MaxPool2d",
    "AveragePool",
    "AveragePool1d",
    "AveragePool2d",
    "GlobalAveragePool",
)


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {name: tl.Lazy(f"{__name__}.layers:{name}") for name in _NAMES}
