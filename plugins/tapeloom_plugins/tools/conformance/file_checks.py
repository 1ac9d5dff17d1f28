"""Checks on serializers, saved settings and migrators."""

import collections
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
    registry,
    take_snapshot,
)
from tapeloom_plugins.tools.conformance.comparing import (
    SINGLE_PRECISION,
    ConformanceError,
    require,
    require_alike,
)
from tapeloom_plugins.tools.conformance.example import Example
from tapeloom_plugins.tools.conformance.surroundings import temporary_folder
from tapeloom_plugins.tools.conformance.training_checks import fit, small_model, small_trainer


def can(serializer: Any, method: str) -> bool:
    """Whether a serializer's class has a `read` or `write` of its own."""
    return getattr(serializer, method) is not getattr(tl.Serializer, method)


def _model(example: Example) -> tl.Model:
    given = example.inputs[0] if example.inputs else small_model()
    return given.clone(backend="numpy")


def _written(serializer: tl.Serializer, snapshot: tl.Snapshot, folder: Path) -> Path:
    path = folder / f"model{next(iter(serializer.suffixes), '')}"
    with path.open("wb") as file:
        serializer.write(snapshot, file)
    return path


def _readable(example: Example, folder: Path) -> Path:
    if example.inputs and callable(example.inputs[0]):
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
    saved = describe(example.component)
    require_alike(describe(rebuild(saved)), saved, "Rebuilt from its saved settings, {}.")
    for field in attrs.fields(cls):
        require(
            _is_plain(saved["settings"].get(field.alias)) or issubclass(cls, tl.Serializer),
            f"Its {field.alias} cannot be saved. Settings may hold numbers, strings, None, arrays, "
            "components, and tuples or dicts of those.",
        )


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | bytes | np.ndarray | np.generic | None)


def migrator_chain(subject: Any) -> None:
    """Each earlier version of a class or format has exactly one migrator to the next."""
    counts: collections.Counter[int] = collections.Counter()
    for entry in registry.entries("migrators"):
        try:
            migrator = entry.load()
        except tl.PluginError:  # Its own check reports that.
            continue
        if migrator.subject == subject:
            counts[migrator.version] += 1
    if isinstance(subject, str):
        versions = range(min(counts), max(counts) + 1)
    else:
        versions = range(1, subject.schema_version)
        for version in counts:
            require(
                version in versions,
                f"A migrator leads from version {version} to {version + 1}, but schema_version "
                f"is {subject.schema_version}, so it never runs.",
            )
    for version in versions:
        require(
            counts[version] == 1,
            f"{counts[version] or 'No'} migrators lead from version {version} to {version + 1}. "
            "Older files need exactly one, from tapeloom_migrators.",
        )
