"""Layers that reduce axes to one value each."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    names = (
        "ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin ArgMax ArgSort CumSum CumProd CumMax"
    )
    return {name: tl.Lazy(f"{__name__}.layers:{name}") for name in names.split()}
