"""Running an author's code on tracers, and explaining where and why that fails."""

import contextlib
import random
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import conditions
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.patching import taking_free_sizes
from tapeloom_plugins.formulas.tracer import Session, Tracer, refuse, session, tracer

Outputs: TypeAlias = dict[str, Expression]
_NOT_THE_AUTHORS = (
    *(str(Path(file).parent) for file in (__file__, tl.__file__, np.__file__)),
    str(Path(sysconfig.get_path("stdlib"), "contextlib.py")),
)
_BUILT_IN = str(Path(__file__).parents[1])
_FREE_SIZES = "Keep to arithmetic and xp's functions, or fix the axis with set_input_shapes"


class TraceError(tl.UsageError):
    """An author's code cannot be traced. The message has its file and line."""

    method = cause = ""
    """Parts of the message: the code's name, and a sentence on where it fails and why."""
    axes: frozenset[str] = frozenset()
    """The free axes whose sizes the code needs as numbers, if that is why."""


def record(
    method: Callable[..., object],
    precision: DTypeLike,
    run: Callable[[], Outputs],
    *,
    branching: bool = False,
) -> Outputs:
    """Return what `run`, which calls the author's `method`, records. It must do so every time.

    With `branching`, the code may compare free sizes, as long as every answer leads either to the
    same result or to an error.
    """

    def again() -> Outputs:
        (session.get() or Session()).repeating()
        return run()

    def once() -> Outputs:
        if not branching:
            with conditions.unconditionally(tracer):  # type: ignore[arg-type]
                return again()
        first, *others = conditions.cases(again, tracer)  # type: ignore[arg-type]
        for other in others:
            if other.result != first.result:
                asked = next(q for q, a in other.answers.items() if first.answers.get(q) != a)
                refuse(
                    f"what it computes depends on whether {asked}. "
                    "Fix that axis with tapeloom.tasks.set_input_shapes"
                )
        return first.result

    try:
        return _confirmed(method, precision, once)
    except TraceError as error:
        if not error.axes:
            raise
    with taking_free_sizes():
        return _confirmed(method, precision, once)


def _confirmed(
    method: Callable[..., object], precision: DTypeLike, once: Callable[[], Outputs]
) -> Outputs:
    with explaining(method, precision):
        marks = [global_draws()]
        outputs = once()
        marks.append(global_draws())
        is_same = once() == outputs
        steps = np.diff([*marks, global_draws()], axis=0) % 624  # Mersenne twisters wrap round.
        # Another thread may draw meanwhile, but hardly the same amount both times.
        if not is_same or (steps[0].any() and (steps[0] == steps[1]).all()):
            advice = (
                "For random numbers, set the cell's noise, or write the step with tl.scan and "
                "call a layer such as Dropout in it. Keep no state outside the step"
                if getattr(method, "__name__", None) == "step"
                else "Draw random numbers from call.random, not from a global generator, and keep "
                "no state outside the call"
            )
            refuse(f"it computes something else each time that it runs. {advice}")
    return outputs


def global_draws() -> tuple[int, int]:
    """Return how far NumPy's and Python's global generators have come."""
    state = np.random.get_state(legacy=False)["state"]
    return state.get("pos", 0), random.getstate()[1][-1]


@contextlib.contextmanager
def explaining(method: Callable[..., object], precision: DTypeLike) -> Iterator[None]:
    """Trace in the block, and turn any failure into an error that names the author's line."""
    token = session.set(current := Session(np.dtype(precision)))
    try:
        with np.errstate(all="ignore"):
            yield
        if current.failure is not None:
            raise current.failure
    except Exception as caught:
        error = current.failure or caught
        reason = str(error) if current.failure else f"it raises {type(error).__name__}: {error}"
        if isinstance(error, conditions.FreeSizeError):
            reason = f"{error}. {_FREE_SIZES}"
        name = getattr(method, "__qualname__", str(method))
        cause = f"At {place_of(method, error)}, {reason.rstrip('.')}."
        failure = TraceError(
            f"{name} cannot be traced, so its gradient cannot be derived. {cause} Or write its "
            "backward pass by hand."
        )
        failure.method, failure.cause = name, cause
        failure.axes = error.axes if isinstance(error, conditions.FreeSizeError) else frozenset()
        raise failure from error
    finally:
        session.reset(token)


def place_of(method: Callable[..., object], error: BaseException) -> str:
    """Return the file and line at which an author's code raised an error."""
    frames = traceback.extract_tb(error.__traceback__)
    code = getattr(getattr(method, "__wrapped__", method), "__code__", None)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_AUTHORS)]
    if code and not code.co_filename.startswith(_BUILT_IN):
        # Skip libraries that the author calls. A built-in, though, calls the author.
        own = [frame for frame in own if frame.filename == code.co_filename] or [
            frame for frame in own if not frame.filename.startswith(_BUILT_IN)
        ]
    if not own:
        return f"{code.co_filename}, line {code.co_firstlineno}" if code else "its code"
    source = f" (`{own[-1].line}`)" if own[-1].line else ""
    return f"{own[-1].filename}, line {own[-1].lineno}{source}"


def expressions_of(arrays: Mapping[str, object]) -> Outputs:
    """Return what the author's code put in some arrays."""
    found = {k: array.expression for k, array in arrays.items() if isinstance(array, Tracer)}
    for name in arrays.keys() - found.keys():
        refuse(f"it replaces its {name}. Assign with `array[...] = value`")
    return found
