"""Calling a scan's step, and saying where and why it goes wrong."""

from collections.abc import Callable

import tapeloom as tl
from tapeloom.extend import sizes, spec_of
from tapeloom_plugins.formulas.operations import batch_in_step
from tapeloom_plugins.formulas.patching import taking_free_sizes
from tapeloom_plugins.formulas.recording import place_of
from tapeloom_plugins.layers.tensor_maths.dispatch import wire
from tapeloom_plugins.layers.tensor_maths.writing import last_argument

_ON_TENSORS = (
    "A step is called as step(state, now), on tensors that have the batch first and no values yet. "
    "Use NumPy's functions on them: np.exp for math.exp, np.arange(len(x)) to number the rows, "
    "np.take_along_axis to index each row, and tl.layers.Noise for random numbers."
)


def mistake(step: object, message: str) -> tl.UsageError:
    """Return the error for a step as a whole."""
    code = getattr(getattr(step, "func", step), "__code__", None)
    place = f" at {code.co_filename}, line {code.co_firstlineno}," if code else ""
    return tl.UsageError(f"The step of a scan,{place} {message}")


def call_step(
    step: Callable[..., object], state: object, now: object, last: tl.Tensor
) -> tuple[object, object]:
    """Return the next state and the output. `last` is the newest tensor among the arguments."""
    batch = spec_of(last).shape[0]
    token = batch_in_step.set(batch if isinstance(batch, sizes.Size) else None)
    outer = last_argument.set(last)
    try:
        try:
            result = step(state, now)
        except TypeError:  # Perhaps from len(x), or from x.shape[0], which is the batch's name.
            with taking_free_sizes({str(last.shape[0]): wire("size", last, 0)}):
                result = step(state, now)
    except Exception as error:
        reason = f"It raises {type(error).__name__}: {str(error).rstrip('.')}."
        if isinstance(error, tl.UsageError):
            reason = str(error)
        elif isinstance(error, TypeError | AttributeError):
            reason += f" {_ON_TENSORS}"
        place = place_of(step, error)
        raise tl.UsageError(f"The step of a scan fails at {place}. {reason}") from error
    finally:
        batch_in_step.reset(token)
        last_argument.reset(outer)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise mistake(
            step,
            f"must return a pair, (state, output), but returns {result!r:.120}. To have the state "
            "as the output too, return it twice.",
        )
    return result[0], result[1]
