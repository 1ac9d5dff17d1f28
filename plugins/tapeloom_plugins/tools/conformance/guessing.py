"""Guessing examples for a class from its annotations, so that most authors need write none."""

import contextlib
import inspect
import io
import itertools
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Component, take_snapshot
from tapeloom_plugins.tools.conformance.comparing import ConformanceError
from tapeloom_plugins.tools.conformance.example import Example, Values, draw
from tapeloom_plugins.tools.conformance.file_checks import can
from tapeloom_plugins.tools.conformance.rig import Rig, by_name
from tapeloom_plugins.tools.conformance.training_checks import small_model

ROWS, SEQUENCES = ("batch", 6), ("batch", "time", 6)
SIGNALS, IMAGES = ("batch", 4, 7), ("batch", 4, 6, 7)
TOKENS = Values(("batch", "time"), 0, 2, "int64")
AROUND_ZERO = Values(SEQUENCES, -4, 4)
_BY_NAME = {tl.Activation: "tanh", tl.Initializer: "normal", tl.Schedule: "constant"}
_BASES = (tl.Cell, tl.Loss, tl.Optimizer)


def guess(cls: Any) -> list[Example]:
    """Return examples of `cls`, or fail with advice on how to state some."""
    reasons: list[str] = []
    if not issubclass(cls, Component):
        with _noting(reasons):
            cls()
            return [Example(lambda folder: cls())]
    elif issubclass(cls, tl.Serializer) and not can(cls, "write"):
        reasons.append("It only reads, so it needs a file")
    else:
        # If it runs on nothing, take what it can be wired to, and the checks will say why.
        for must_run, whole in itertools.product((True, False), (4, 2, 3)):
            with _noting(reasons):
                required = [f for f in attrs.fields(cls) if f.init and f.default is attrs.NOTHING]
                component = cls(**{f.alias: _sample(_hint(cls, f), whole) for f in required})
                suitable = _inputs(component, must_run, reasons)
                if suitable:
                    examples = [Example(component, *inputs) for inputs in suitable]
                    return examples + list(_variants(component, suitable[0]))
    raise ConformanceError(
        f"No example could be made up ({reasons[0].rstrip('.')}). Return a function that gives "
        "tapeloom.testing.Example objects from a tapeloom_examples hook."
    )


@contextlib.contextmanager
def _noting(reasons: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reasons.append(str(error) or repr(error))


def _hint(cls: type, field: Any) -> object:
    try:
        return typing.get_type_hints(cls)[field.name]
    except (NameError, KeyError):
        return field.type


def _sample(hint: object, whole: int) -> object:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Annotated, typing.Union, types.UnionType):
        return _sample(arguments[0], whole)
    if origin is Literal:
        return arguments[0]
    if origin is tuple:
        return tuple(_sample(item, whole) for item in arguments if item is not ...)
    samples: dict[Any, Any] = {int: whole, float: 0.3, bool: True, **_BY_NAME}
    if hint not in samples:
        raise TypeError(f"A setting of type {getattr(hint, '__name__', hint)} has no default")
    return samples[hint]


def _inputs(component: Any, must_run: bool, reasons: list[str]) -> list[tuple[Any, ...]]:
    """Return the usual kinds of input that a component accepts."""
    if isinstance(component, tl.Activation):
        return [(AROUND_ZERO,)]
    ids, shares = Values(("batch",), 0, 6, "int64"), Values(ROWS, 0.05, 0.95)
    if isinstance(component, tl.Metric):
        random = np.random.default_rng(0)
        for target in (ids, shares):
            with _noting(reasons):
                component.measure(np, *(draw(a, {"batch": 3}, random) for a in (ROWS, target)))
                return [(ROWS, target)]
        return []
    if not isinstance(component, tl.Layer):
        return [()]
    if isinstance(component, tl.Loss):
        targets = [shares, ids] if component.needs_target else [None]
        candidates = [(ROWS, target, Values(("batch",), 0.5, 2)) for target in targets]
        return _accepted(component, candidates, must_run, reasons)
    groups = (_accepted(component, group, must_run, reasons) for group in _candidates(component))
    return next(filter(None, groups), [])


def _candidates(layer: tl.Layer) -> Iterator[list[tuple[Any, ...]]]:
    """Yield groups of inputs, the likeliest first."""
    floats: list[list[Any]] = [[ROWS, SEQUENCES], [IMAGES], [SIGNALS]]
    for families in (floats, [[TOKENS]]):
        for arity, family in itertools.product(_arities(layer), families):
            yield [(shape,) * arity for shape in family]
    if 1 < (arity := _arities(layer)[0]) < 4:
        for mixed in itertools.product((SEQUENCES, ROWS, IMAGES, TOKENS), repeat=arity):
            yield [mixed]


def _accepted(layer: tl.Layer, group: list[Any], must_run: bool, reasons: list[str]) -> list[Any]:
    """Return the inputs on which the layer runs, or else those to which it can be wired."""
    accepted = []
    for inputs in group:
        with _noting(reasons):
            Rig(layer, inputs).wire()
            accepted.append(_within_domain(layer, inputs) if must_run else inputs)
    return accepted


def _arities(layer: tl.Layer) -> list[int]:
    rule = layer.compose if isinstance(layer, tl.Composite) else layer.output
    arguments = inspect.signature(rule).parameters.values()
    needed = sum(a.kind is a.POSITIONAL_OR_KEYWORD and a.default is a.empty for a in arguments)
    if isinstance(layer, tl.Cell) or not any(a.kind is a.VAR_POSITIONAL for a in arguments):
        return [needed]
    return [max(needed, 2), 1]


def _within_domain(layer: tl.Layer, inputs: tuple[object, ...]) -> tuple[object, ...]:
    """Return the inputs, made positive if the layer needs that, as a logarithm does."""
    rig = Rig(layer, inputs)
    model = rig.model()
    if all(np.isfinite(a).all() for a in by_name(model, model.predict(rig.arrays())).values()):
        return inputs
    return tuple(Values(given, 0.2, 0.9) if isinstance(given, tuple) else given for given in inputs)


def _refuses(serializer: tl.Serializer) -> bool:
    """Whether the serializer refuses the sample model. The checks report any other failure."""
    try:
        serializer.write(take_snapshot(small_model()), io.BytesIO())
    except Exception as error:
        return isinstance(error, tl.UsageError)
    return False


def _variants(component: Any, inputs: tuple[Any, ...]) -> Iterator[Example]:
    """Vary each setting from its default, because a default of 0 or 1 can hide a missing term."""
    cls = type(component)
    shared = {f.name for base in _BASES if issubclass(cls, base) for f in attrs.fields(base)}
    changes: list[tuple[dict[str, Any], tuple[Any, ...]]] = []
    numbers: dict[str, float] = {}
    for field in attrs.fields(cls):
        if not field.init or field.name in shared:
            continue
        value, hint = getattr(component, field.name), _hint(cls, field)
        if isinstance(value, bool):
            changes.append(({field.alias: not value}, inputs))
        elif typing.get_origin(hint) is Literal:
            changes += [({field.alias: v}, inputs) for v in typing.get_args(hint) if v != value]
        elif isinstance(value, float):
            with contextlib.suppress(Exception):
                attrs.evolve(component, **numbers, **{field.alias: 0.7 * value or 0.1})
                numbers[field.alias] = 0.7 * value or 0.1
    changes += [(numbers, inputs)] if numbers else []
    if isinstance(component, tl.Cell):
        lengths = Values(("batch",), 1, 5, "int64")
        state = [("batch", 2 * component.units)] * len(component.states)
        changes.append(({"bidirectional": True, "return_state": True}, (*inputs, lengths, *state)))
        changes.append(({"return_sequences": False, "bias": False}, inputs))
    for settings, given in changes:
        with contextlib.suppress(tl.UsageError):  # The component may refuse a value.
            variant = attrs.evolve(component, **settings)
            if isinstance(variant, tl.Layer):
                Rig(variant, given).wire()
            elif isinstance(variant, tl.Serializer) and _refuses(variant):
                continue
            yield Example(variant, *given)
