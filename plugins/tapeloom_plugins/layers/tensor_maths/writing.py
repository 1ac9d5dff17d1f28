"""Assignment to tensors. A write adds nodes, and the tensor then stands for their result.

The library does the writing, on tracers. A tensor that NumPy would give as a view keeps the tracers
that made it, so that a write passes up to its base, and from there down to all the views.
"""

import contextvars
import weakref
from typing import NamedTuple

import tapeloom as tl
from tapeloom.extend import spec_of
from tapeloom.internal import is_newer, overwrite
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.tracer import Tracer
from tapeloom_plugins.layers.tensor_maths.nodes import Wired, Wiring


class _View(NamedTuple):
    """What a tensor is a view of. `whole` is a tracer for `base`, and `part` that view of it."""

    base: Wired
    whole: Tracer
    part: Tracer

    def of(self, base: Expression) -> Expression:
        self.whole.assign(base)
        return self.part.expression


last_argument = contextvars.ContextVar[tl.Tensor | None]("last_argument", default=None)
"""While a scan's step is wired, the last that it was given. It may change only newer tensors."""
_views = weakref.WeakKeyDictionary[Wired, _View]()
_viewers = weakref.WeakKeyDictionary[Wired, weakref.WeakSet[tl.Tensor]]()
_buffers = weakref.WeakSet[Wired]()  # Copies, new arrays, and what has been assigned to.


class Operands:
    """The tracers that one call of the library gets for its tensors, and what it does to them."""

    def __init__(self, wiring: Wiring, target: object) -> None:
        self._wiring, self._target = wiring, target
        self._given: list[tuple[Wired, Tracer, Expression]] = []

    def tracer(self, x: Wired) -> Tracer:
        """Return a tracer for a tensor. A view of an assignment's `target` shows that it is one."""
        view, expression = _views.get(x), self._wiring.expression
        is_own = view and view.base is self._target
        contents = view.of(expression(view.base)) if view and is_own else expression(x)
        found = Tracer(contents, like=view.part if view else None)
        self._given.append((x, found, contents))
        return found

    def tensor(self, result: Tracer, function: str) -> Wired:
        """Return the tensor for a result of the function of that name."""
        is_old, tensor = result.expression in self._wiring, self._wiring.tensor(result.expression)
        base = next((x for x, given, _ in self._given if given is result.base), None)
        if is_old and tensor is not base:  # NumPy makes an array, which can change by itself.
            tensor = tl.layers.Identity()(tensor)
        if function == "copy" or function.endswith("_like"):
            _buffers.add(tensor)
        elif base is not None and tensor is not base and isinstance(tensor, tl.Tensor):
            _views[tensor] = _View(base, result.base, result)
            _viewers.setdefault(base, weakref.WeakSet()).add(tensor)
        return tensor

    def write_back(self) -> None:
        """Change each tensor whose tracer the function has changed."""
        changed = [(x, now.expression) for x, now, old in self._given if now.expression is not old]
        for x, new in [(x, self._wiring.tensor(contents)) for x, contents in changed]:
            _assign(x, new)


def augmented(x: Wired, result: Wired) -> Wired:
    """Finish `x += y` or its like. Only a buffer changes in place: others get a new tensor."""
    base = x
    while base in _views:
        base = _views[base].base
    if (
        base not in _buffers
        or not isinstance(result, Wired)
        or spec_of(x).dtype.kind != spec_of(result).dtype.kind
    ):
        return result
    x[...] = result
    return x


def _assign(x: Wired, new: Wired) -> None:
    if view := _views.get(x):
        wiring = Wiring([view.base, new], 0)
        view.of(wiring.expression(view.base))
        view.part.assign(wiring.expression(new))
        return _assign(view.base, wiring.tensor(view.whole.expression))
    last = last_argument.get()
    if not isinstance(x, tl.Tensor) or (last and not is_newer(x, last)):
        raise tl.UsageError(
            f"Cannot assign to {x!r}. Inputs, parameters, and what a scan's step is given or takes "
            "from outside are read-only, as are their views. Assign to a copy: `b = x.copy()`, and "
            "then `b[index] = value`."
        )
    _buffers.add(x)
    return _spread(x, new)


def _spread(x: tl.Tensor, new: Wired) -> None:
    """Change a tensor, and let its views see that."""
    overwrite(x, tl.layers.Identity()(new))
    for viewer in list(_viewers.get(x, ())):
        wiring = Wiring([x], 0)
        _spread(viewer, wiring.tensor(_views[viewer].of(wiring.expression(x))))
