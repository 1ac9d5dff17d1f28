"""More optimizers. Those that PyTorch has take its settings and defaults."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_optimizers() -> dict[str, tl.Lazy]:
    names = ("Adadelta", "Adagrad", "Lion", "RMSprop", "Rprop")
    return {name: tl.Lazy(f"{__name__}.{name.lower()}:{name}") for name in names}
