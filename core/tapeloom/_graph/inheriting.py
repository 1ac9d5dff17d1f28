"""Whoever changes a forward pass gets that pass's gradient, whatever the parent class wrote."""

from tapeloom._base.errors import MissingMethodError


def disinherit(
    cls: type, base: type, forward: str, dependents: tuple[str, ...], always: tuple[str, ...] = ()
) -> None:
    """Give a class the `base`'s methods again, where its own were written for another `forward`.

    One of `dependents` stays if its class has no forward pass, and so was written for subclasses.
    """

    def owner(name: str) -> int:
        return next(at for at, each in enumerate(cls.__mro__) if name in vars(each))

    for name in (*dependents, *always):
        if (at := owner(name)) > owner(forward) and (parent := cls.__mro__[at]) is not base:
            passes = (forward, *always)
            if name in always or any(
                getattr(parent, k, None) is not getattr(base, k) for k in passes
            ):
                setattr(cls, name, getattr(base, name))


def not_callable(component: object, backward: str, forward: str) -> MissingMethodError:
    """Return the error for a hand-written backward pass that calls a derived one."""
    return MissingMethodError(
        f"{type(component).__name__} calls a parent's {backward} that is derived, and cannot be "
        f"called. Leave {backward} out, so that it is derived from {forward}, or write all of it."
    )
