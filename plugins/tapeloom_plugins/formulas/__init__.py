"""Deriving the backward pass of code that gives only its forward pass.

The author's code runs once on stand-in arrays, which record it as an expression. The expression
is differentiated, and both are then run on an array module, compiled, or exported.

| Modules, in reading order | Job |
|---|---|
| `expressions`, `operations`, `stable`, `indexing` | expressions, and building them |
| `stand_ins`, `functions`, `arranging` | NumPy's interface on top of those |
| `derivatives` | the table of derivatives |
| `formula`, `recording`, `calls`, `tracing` | running code on stand-ins, which gives a `Formula` |
| `array_calls`, `routines`, `hoisting` | running a formula on NumPy or CuPy |
| `layers`, `cells`, `activations`, `inherited`, `sites` | running that in place of the code |
| `overriding`, `remembering` | changed copies of a frozen object, and results kept for one |
"""

import tapeloom as tl

_SERVICES = {
    "activations": ("activation_value", "activation_slope"),
    "inherited": ("layer_backward", "loss_gradient", "step_backward"),
    "sites": ("derive_sites",),
}


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        name: tl.Lazy(f"{__name__}.{module}:{name}")
        for module, names in _SERVICES.items()
        for name in names
    }
