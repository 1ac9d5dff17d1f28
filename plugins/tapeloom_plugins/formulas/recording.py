"""Running an author's code on stand-ins, and explaining where and why that fails."""

import contextlib
import contextvars
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import (
    Expression,
    Opaque,
)
from tapeloom_plugins.formulas.overriding import fields_of, overriding
from tapeloom_plugins.formulas.stand_ins import (
    Session,
    StandIn,
    expression_of,
    refuse,
    session,
)

_Component = TypeVar("_Component")
_NOT_THE_AUTHORS = (
    *(str(Path(file).parent) for file in (__file__, tl.__file__, np.__file__)),
    str(Path(sysconfig.get_path("stdlib"), "contextlib.py")),
)


class TraceError(tl.UsageError):
    """An author's code cannot be traced. The message has its file and line."""

    method = cause = ""
    """Parts of the message: the code's name, and a sentence on where it fails and why."""


def has_own_slope(activation: tl.Activation) -> bool:
    """Whether an activation's derivative is written by hand."""
    return type(activation).slope is not tl.Activation.slope


is_kept_whole = contextvars.ContextVar("is_kept_whole", default=has_own_slope)
"""The test for an activation that is recorded as one operation, and not traced."""


def record(
    method: Callable[..., Any], precision: Any, run: Callable[[], dict[str, Expression]]
) -> dict[str, Expression]:
    """Return what `run`, which calls the author's `method`, records. It must do so every time."""
    with _explaining(method, Session(precision)):
        outputs = run()
        if run() != outputs:
            refuse(
                "it computes something else each time that it runs. Draw random numbers from "
                "call.random, not from a global generator, and keep no state outside the call"
            )
    return outputs


@contextlib.contextmanager
def _explaining(method: Callable[..., Any], current: Session) -> Iterator[None]:
    """Turn any failure into an error that names the author's line."""
    token = session.set(current)
    try:
        with np.errstate(all="ignore"):
            yield
        if current.failure is not None:
            raise current.failure
    except Exception as caught:
        error = current.failure or caught
        frames = traceback.extract_tb(error.__traceback__)
        code = getattr(method, "__code__", None)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_AUTHORS)]
        if code and not code.co_filename.startswith(str(Path(__file__).parents[1])):
            # Skip libraries that the author calls. A built-in, though, calls the author.
            own = [frame for frame in own if frame.filename == code.co_filename] or own
        if own:
            place = f"{own[-1].filename}, line {own[-1].lineno}"
            place += f" (`{own[-1].line}`)" if own[-1].line else ""
        else:
            place = f"{code.co_filename}, line {code.co_firstlineno}" if code else "its code"
        reason = str(error) if current.failure else f"it raises {type(error).__name__}: {error}"
        name = getattr(method, "__qualname__", str(method))
        cause = f"At {place}, {reason.rstrip('.')}."
        failure = TraceError(
            f"{name} cannot be traced, so its gradient cannot be derived. {cause} Or write its "
            "backward pass by hand."
        )
        failure.method, failure.cause = name, cause
        raise failure from error
    finally:
        session.reset(token)


def with_whole_activations(component: _Component) -> _Component:
    """Return the component with each activation that `is_kept_whole` recorded as a whole."""

    def shield(value: Any) -> Any:
        if type(value) in (tuple, list) and any(shield(item) is not item for item in value):
            return type(value)(map(shield, value))
        if not isinstance(value, tl.Activation):
            return value
        if not is_kept_whole.get()(value):
            return with_whole_activations(value)

        def forward(_: Any, x: Any) -> StandIn:
            x = expression_of(x)
            return StandIn(operations.elementwise("activate", x, setting=Opaque(value)))

        return overriding(value, forward=forward, slope=value.slope)

    fields = fields_of(component)
    changed = {name: new for name, old in fields.items() if (new := shield(old)) is not old}
    if not changed:
        return component
    copy: _Component = object.__new__(type(component))
    for name, value in (fields | changed).items():
        object.__setattr__(copy, name, value)
    return copy


def expressions_of(arrays: Mapping[str, Any]) -> dict[str, Expression]:
    """Return what the author's code put in some arrays, all of which it must have filled."""
    for name, array in arrays.items():
        if not (isinstance(array, StandIn) and array.is_written):
            refuse(f"it leaves some of its {name} unassigned. Assign with `array[...] = value`")
    return {name: array.expression for name, array in arrays.items()}
