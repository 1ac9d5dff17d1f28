"""Element-wise maths that broadcasts as in NumPy, and the batched matrix product."""

import tapeloom as tl

_LAYERS = {
    "functions": "Subtract Multiply Divide Power Remainder Maximum Minimum Elementwise "
    "Abs Negate Reciprocal Sqrt Exp Expm1 Log Log1p Sin Cos Erf Floor Ceil "
    "Equal Greater GreaterOrEqual Less LessOrEqual And Or Not IsNaN Where",
    "limits": "Cast Clip PReLU",
    "matmul": "MatMul",
}


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {
        name: tl.Lazy(f"{__name__}.{module}:{name}")
        for module, names in _LAYERS.items()
        for name in names.split()
    }
