"""Checks on serializers and saved settings."""

import copy
import inspect
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import (
    describe,
    model_from_snapshot,
    rebuild,
    take_snapshot,
)
from tapeloom_plugins.tools.conformance.comparing import (
    SINGLE_PRECISION,
    ConformanceError,
    difference,
    require,
    require_alike,
)
from tapeloom_plugins.tools.conformance.example import Example
from tapeloom_plugins.tools.conformance.surroundings import temporary_folder
from tapeloom_plugins.tools.conformance.training_checks import fit, small_model, small_trainer

_METADATA = {
    "text": "naïve 値\n",
    "nothing": None,
    "flag": True,
    "whole": 2**53 + 1,
    "fraction": 0.1 + 0.2,
    "not finite": [np.inf, np.nan],
    "bytes": b"\0\xff",
    "list": [1, ["a", []]],
    "tuple": (1, ("a", ())),
    "dict": {"inner": {}, 3: "three"},
    "scalars": [np.float32(0.1), np.int64(7)],
    "arrays": [np.arange(6, dtype="int16").reshape(2, 3).T, np.array(0.1), np.zeros((0, 2))],
    "labels": np.array(["no", "yes"]),
}


def can(serializer: Any, method: str) -> bool:
    """Whether a serializer's class has a `read` or `write` of its own."""
    return getattr(serializer, method) is not getattr(tl.Serializer, method)


def _model(example: Example) -> tl.Model:
    given = example.inputs[0] if example.inputs else small_model()
    return given.clone(backend="numpy")


def _written(serializer: tl.Serializer, snapshot: tl.Snapshot, folder: Path) -> Path:
    path = folder / f"model{next(iter(serializer.suffixes), '')}"
    with path.open("w+b") as file:
        serializer.write(snapshot, file)
    return path


def _readable(example: Example, folder: Path) -> Path:
    if (
        example.inputs
        and callable(example.inputs[0])
        and not isinstance(example.inputs[0], tl.Model)
    ):
        return Path(example.inputs[0](folder))
    return _written(example.component, take_snapshot(_model(example)), folder)


def untouched_snapshot(example: Example) -> None:
    """Writing must not change the snapshot, because its arrays are the model's own."""
    snapshot = take_snapshot(_model(example))
    expected = copy.deepcopy(snapshot)
    with temporary_folder() as folder:
        _written(example.component, snapshot, folder)
    require_alike(snapshot, expected, "write changes the snapshot: {}.")


def round_trip(example: Example) -> None:
    """A model predicts the same after saving and loading. Bare weights come back equal."""
    model, serializer = _model(example), example.component
    with temporary_folder() as folder:
        snapshot = serializer.read(_written(serializer, take_snapshot(model), folder))
        if "graph" not in snapshot:
            weights = serializer.weights_for(model, snapshot["parameters"])
            require_alike(dict(weights), dict(model.parameters), "In the weights read back, {}.")
            return
        loaded = model_from_snapshot(snapshot, backend="numpy")
    random = np.random.default_rng(0)
    arrays = [
        random.uniform(0, 2, [axis if isinstance(axis, int) else 3 for axis in source.shape])
        for source in model.graph.inputs
    ]
    got, expected = (
        m.predict(
            {s.name: a.astype(s.dtype) for s, a in zip(m.graph.inputs, arrays, strict=True)},
        )
        for m in (loaded, model)
    )
    require_alike(got, expected, "From the model read back, {}.", SINGLE_PRECISION)


def metadata(example: Example) -> None:
    """Each kind of value in a model's metadata comes back equal, or is refused when written.

    A format that holds only weights, or a graph in terms of its own, may leave all of it out.
    """
    serializer, written = example.component, take_snapshot(_model(example))
    for key, value in _METADATA.items():
        written["metadata"] = _model(example).metadata | {key: copy.deepcopy(value)}
        with temporary_folder() as folder:
            try:
                path = _written(serializer, written, folder)
            except tl.TapeloomError:
                continue
            snapshot = serializer.read(path)
        if key not in snapshot.get("metadata", {}):
            translated = difference(snapshot.get("graph"), written["graph"])
            require(translated, f"It drops metadata[{key!r}], which was {value!r}.")
            continue
        got = snapshot["metadata"][key]
        require(
            _equal(got, value),
            f"It changes metadata[{key!r}] from {value!r} to {got!r:.200}. Keep each value and "
            "its type, or refuse it with tapeloom.UsageError.",
        )


def _equal(got: Any, expected: Any) -> bool:
    """Whether plain data is equal, with no list for a tuple and no array for a number."""
    if isinstance(expected, np.ndarray):
        alike = isinstance(got, np.ndarray) and got.dtype == expected.dtype
        return alike and np.array_equal(got, expected)
    if isinstance(expected, dict):
        alike = isinstance(got, dict) and got.keys() == expected.keys()
        return alike and all(_equal(got[key], item) for key, item in expected.items())
    if isinstance(expected, list | tuple):
        alike = isinstance(got, type(expected)) and len(got) == len(expected)
        return alike and all(map(_equal, got, expected))
    return not isinstance(got, np.ndarray) and not difference(got, expected)


def exact_resume(example: Example) -> None:
    """A format that keeps training state keeps all of it, to the bit."""
    trainer, serializer = small_trainer(), example.component
    fit(trainer, 5)
    with temporary_folder() as folder:
        try:
            path = _written(serializer, take_snapshot(trainer), folder)
        except tl.TapeloomError:  # A refusal is allowed, because it loses nothing.
            return
        snapshot = serializer.read(path)
        if "trainer" in snapshot:
            resumed = small_trainer()
            resumed.restore(snapshot)
            message = "After a resume, {} as in an unbroken run."
            require_alike(fit(resumed), fit(small_trainer()), message)


def damaged_files(example: Example) -> None:
    """A serializer knows its own files, and refuses damaged ones with a `TapeloomError`."""
    serializer = example.component
    with temporary_folder() as folder:
        path = _readable(example, folder)
        content = b"" if path.is_dir() else path.read_bytes()
        require(serializer.recognises(path, content[:4096]), f"recognises refuses {path.name}.")
        require(isinstance(serializer.read(path), dict), "read must return a snapshot, a dict.")
        damages = {"cut in half": content[: len(content) // 2], "of rubbish": bytes(range(7, 256))}
        for damage, bad in damages.items() if content else ():
            damaged = path.with_name(f"damaged-{path.name}")
            damaged.write_bytes(bad)
            try:
                serializer.read(damaged)
            except tl.TapeloomError:
                continue
            except Exception as error:
                raise ConformanceError(
                    f"A file {damage} gives {error!r:.100}. Raise tapeloom.FileError."
                ) from error
            raise ConformanceError(f"A file {damage} is read without an error.")


def settings(example: Example) -> None:
    """Settings are attrs fields, and come back from their saved form unchanged."""
    cls = type(example.component)
    declared = [
        name for name, hint in inspect.get_annotations(cls).items() if "ClassVar" not in str(hint)
    ]
    require(
        "__attrs_attrs__" in vars(cls) or not (declared or "__init__" in vars(cls)),
        "Its settings would not be saved. Declare them as annotated fields, under @attrs.frozen.",
    )
    require(
        isinstance(getattr(cls, "suffixes", ()), tuple),
        'Its suffixes must be a tuple, such as (".json",).',
    )
    require(
        not (issubclass(cls, tl.Activation) and callable(getattr(cls, "parameters", None))),
        "It declares parameters, but an activation has none. Make it a tl.Layer.",
    )
    require(
        not issubclass(cls, tl.Composite) or cls.parameters is tl.Layer.parameters,
        "It declares parameters, but a composite has only its parts'. Make a tl.Parameter in "
        "compose, and use it as a tensor.",
    )
    saved = describe(example.component)
    require_alike(describe(rebuild(saved)), saved, "Rebuilt from its saved settings, {}.")
    for field in attrs.fields(cls):
        require(
            _is_plain(saved["settings"].get(field.alias)) or issubclass(cls, tl.Serializer),
            f"Its {field.alias} cannot be saved. Settings may hold numbers, strings, None, arrays, "
            "components, and tuples or dicts of those.",
        )


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | bytes | np.ndarray | np.generic | None)
