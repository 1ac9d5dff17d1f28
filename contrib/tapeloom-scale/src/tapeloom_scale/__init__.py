"""A learned factor for each feature."""

import attrs

import tapeloom as tl


@attrs.frozen
class Scale(tl.Layer):
    """y = x·w, from (..., features) to the same shape."""

    initial: float = 1.0

    schema_version = 2

    def output(self, x: tl.Spec) -> tl.Spec:
        return x

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        return {"weight": tl.Parameter((x.shape[-1],), self.initial)}

    def forward(self, call: tl.Call) -> None:
        call.output[...] = call.input * call.parameters["weight"]


def flatten_weight(saved: dict) -> None:
    """Version 2 calls `start` `initial`, and drops the weight's first axis."""
    saved["settings"]["initial"] = saved["settings"].pop("start")
    saved["arrays"]["weight"] = saved["arrays"]["weight"].reshape(-1)


@tl.hookimpl
def tapeloom_layers() -> dict[str, type]:
    return {"Scale": Scale}


@tl.hookimpl
def tapeloom_migrators() -> dict[str, tl.Migrator]:
    return {"flatten_weight": tl.Migrator(Scale, 1, flatten_weight)}
