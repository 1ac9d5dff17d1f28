"""The `.net` files of Douglas Bagnall's recur: reading every version, and writing the last."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_serializers() -> dict[str, tl.Lazy]:
    return {"RecurNet": tl.Lazy(f"{__name__}.serializer:RecurNet")}


@tl.hookimpl
def tapeloom_migrators() -> dict[str, tl.Lazy]:
    return {
        f"recur_from_{version}": tl.Lazy(f"{__name__}.migrators:from_{version}")
        for version in range(10)
    }


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {
        "RecurCell": tl.Lazy(f"{__name__}.cell:RecurCell"),
        "RecurClockwork": tl.Lazy(f"{__name__}.cell:RecurClockwork"),
    }


@tl.hookimpl
def tapeloom_losses() -> dict[str, tl.Lazy]:
    return {"RecurCrossEntropy": tl.Lazy(f"{__name__}.loss:RecurCrossEntropy")}


@tl.hookimpl
def tapeloom_optimizers() -> dict[str, tl.Lazy]:
    return {"RecurAdagrad": tl.Lazy(f"{__name__}.adagrad:RecurAdagrad")}


@tl.hookimpl
def tapeloom_tasks() -> dict[str, tl.Lazy]:
    return {"recur_streams": tl.Lazy(f"{__name__}.training:recur_streams")}
