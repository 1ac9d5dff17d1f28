"""A learned factor for each feature."""

import attrs

import tapeloom as tl


@attrs.frozen
class Scale(tl.Layer):
    """y = x·w, from (..., features) to the same shape."""

    start: float = 1.0

    def output(self, x: tl.Spec) -> tl.Spec:
        return x

    def parameters(self, x: tl.Spec) -> dict[str, tl.Parameter]:
        return {"weight": tl.Parameter((1, x.shape[-1]), self.start)}

    def forward(self, call: tl.Call) -> None:
        call.output[...] = call.input * call.parameters["weight"]


@tl.hookimpl
def tapeloom_layers() -> dict[str, type]:
    return {"Scale": Scale}
