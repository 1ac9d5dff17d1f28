"""Estimates with standard errors, for one series or for each of thousands.

| Modules, in reading order | Job |
|---|---|
| `vectors`, `parts`, `items` | the parameters as a vector, the data by shape, each item's loss |
| `tracing`, `planning`, `compiling`, `routes` | the loss as one expression, and running it |
| `problem`, `function` | losses and derivatives at many points, and at one for users |
| `descent`, `curvature`, `kinks`, `solving` | going downhill, judging, and the two in turn |
| `checkpoints`, `result`, `task` | the task itself |
"""

import tapeloom as tl


@tl.hookimpl
def tapeloom_tasks() -> dict[str, tl.Lazy]:
    return {
        "estimate": tl.Lazy(f"{__name__}.task:estimate"),
        "Estimate": tl.Lazy(f"{__name__}.result:Estimate"),
        "LossFunction": tl.Lazy(f"{__name__}.function:LossFunction"),
    }
