"""One meaning for each line of NumPy: what it computes, its gradient, and how both are run.

Code runs once on tracers, which record it as an expression. The expression is differentiated, and
both are then run on an array module, compiled, or exported. Maths on tensors goes through the same
library, and its expression becomes nodes.

| Modules, in reading order | Job |
|---|---|
| `expressions`, `operations`, `stable`, `indexing`, `convolutions`, `nested` | the primitives |
| `tracer`, `pairs`, `library` | NumPy's interface on top of those |
| `scans`, `through_time`, `derivatives` | recurrences, their gradient, and the table of slopes |
| `tangents`, `batching` | forward mode, and one row's expression as that of many |
| `formula`, `patching`, `recording`, `calls`, `tracing`, `updates` | running code on tracers |
| `specialising`, `recurrences`, `reusing` | one trace for all sizes |
| `unfolding` | convolution and pooling as windows and products |
| `special`, `array_calls`, `routines`, `hoisting` | running a formula on NumPy or CuPy |
| `contracts`, `replacing`, `derived`, `cells`, `activations` | running that in place of the code |
| `joining`, `sites` | one formula for neighbouring nodes, and the pass over a binding |
"""

import tapeloom as tl


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "Activations": tl.Lazy(f"{__name__}.activations"),
        "DeriveSites": tl.Lazy(f"{__name__}.sites:derive_sites"),
    }
