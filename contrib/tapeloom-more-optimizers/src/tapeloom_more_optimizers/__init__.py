"""More optimizers. Those that PyTorch has take its settings and defaults."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_optimizers() -> dict[str, tl.Lazy]:
    names = ("Adadelta", "Adagrad", "Lion", "Lookahead", "Muon", "Prodigy", "RMSprop", "Rprop")
    modules = {name: name.lower() for name in names} | {"ScheduleFreeAdamW": "schedule_free"}
    return {name: tl.Lazy(f"{__name__}.{module}:{name}") for name, module in modules.items()}
