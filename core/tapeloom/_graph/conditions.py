"""What happens when code asks a question about a free axis that its arithmetic cannot answer.

`time > 4096` is true at some sizes and false at others. So code that must hold at every size is
run once for each answer. A case in which it raises an error is one in which the model cannot run
anyway, and the remaining cases must agree.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, NoReturn, TypeVar

import attrs

from tapeloom._base.errors import UsageError

_Result = TypeVar("_Result")
_MOST_CASES = 64


class FreeSizeError(UsageError, TypeError):
    """Code needs the number behind a size that is free.

    Attributes:
        axes: The free axes that the size follows, each as it is printed.
    """

    axes: frozenset[str] = frozenset()


class Case(NamedTuple, Generic[_Result]):
    """What code gave, and the answers under which it did, by their questions."""

    result: _Result
    answers: dict[str, bool]


@attrs.define
class _Run:
    """One run of code on free sizes.

    Attributes:
        answers: Those given so far, or None if no question may be asked.
        as_array: Turns a size into an array of no axes, for arithmetic that is not whole.
        failure: The first refusal, which counts even if the code catches it.
    """

    answers: dict[str, bool] | None
    as_array: Callable[[object], object] | None = None
    failure: FreeSizeError | None = None


_run: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("run", default=None)


def refuse(message: str, axes: Iterable[str]) -> NoReturn:
    """Raise the error for code that needs a number in place of a size that follows `axes`."""
    error, run = FreeSizeError(message), _run.get()
    error.axes = frozenset(axes)
    if run is not None and run.failure is None:
        run.failure = error
    raise error


def is_answering() -> bool:
    """Whether questions are answered or refused. Otherwise `==` compares two sizes' formulas."""
    return _run.get() is not None


def answer(question: str, axes: Iterable[str], *, likely: bool) -> bool:
    """Return this run's answer to a question. The `likely` one, for large sizes, is tried first."""
    run = _run.get()
    if run is None or run.answers is None:
        refuse(f"it asks whether {question}, which depends on a free axis", axes)
    return run.answers.setdefault(question, likely)


def array_maker() -> Callable[[object], object] | None:
    """Return what turns a size into an array, in code that is being traced."""
    run = _run.get()
    return run.as_array if run else None


@contextlib.contextmanager
def _entering(run: _Run | None) -> Iterator[None]:
    token = _run.set(run)
    try:
        yield
    finally:
        _run.reset(token)
        if run is not None and run.failure is not None:
            raise run.failure


def comparing_formulas() -> contextlib.AbstractContextManager[None]:
    """Return a context for code that knows of free sizes, in which `==` means "surely equal"."""
    return _entering(None)


def unconditionally(
    as_array: Callable[[object], object] | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Return a context in which a question that has no sure answer raises `FreeSizeError`."""
    return _entering(_Run(None, as_array))


def cases(
    code: Callable[[], _Result], as_array: Callable[[object], object] | None = None
) -> list[Case[_Result]]:
    """Run `code` for each set of answers, and return the cases in which it accepts the sizes.

    The first is that of large sizes, if it is among them.

    Raises:
        FreeSizeError: If the code needs a plain number, or asks too much.
    """
    found: list[Case[_Result]] = []
    errors: list[Exception] = []
    waiting: list[dict[str, bool]] = [{}]
    while waiting:
        if len(found) + len(errors) == _MOST_CASES:
            refuse("it asks too many questions about the sizes of free axes", ())
        given = waiting.pop()
        answers = dict(given)
        try:
            with _entering(_Run(answers, as_array)):
                found.append(Case(code(), answers))
        except FreeSizeError:
            raise
        except (UsageError, ValueError, IndexError, AssertionError) as error:
            errors.append(error)
        asked = list(answers.items())
        for at in range(len(given), len(asked)):
            question, first_answer = asked[at]
            waiting.append(dict(asked[:at]) | {question: not first_answer})
    if not found:
        raise errors[0]
    return found
