"""Saving and loading, in any registered format."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import attrs
from numpy.typing import ArrayLike

from tapeloom._base.errors import FileError, TapeloomWarning, UsageError
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import checked
from tapeloom._base.sharing import read_in_turn
from tapeloom._contracts.strategy import Strategy
from tapeloom._files.serializer import reader_for, writer_for
from tapeloom._model.model import Model, Stream
from tapeloom._model.sharing import shareable
from tapeloom._plugins.component import rebuild
from tapeloom._plugins.registry import registry
from tapeloom._plugins.services import service
from tapeloom._snapshots.sections import Snapshot
from tapeloom._snapshots.snapshot import (
    model_from_snapshot,
    model_snapshot,
)
from tapeloom._snapshots.upgrade import upgrade, well_formed
from tapeloom._training.plan import Plan
from tapeloom._training.trainer import Trainer

PathLike: TypeAlias = str | os.PathLike[str]


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise UsageError(f"Expected the path of a file or run folder, but got {path!r:.80}.")
    return Path(path)


def take_snapshot(subject: Model | Trainer | Stream) -> Snapshot:
    """Return the state of `subject` as plain data. Its arrays may be the live ones."""
    if isinstance(subject, Trainer):
        if subject.fitting is None and (subject._state.half_done or subject._state.pending):
            message = (
                "An interrupt cut this trainer's last step short, so it will not resume exactly."
            )
            warnings.warn(message, TapeloomWarning, stacklevel=3)
        return subject._snapshot()
    if isinstance(subject, Stream):
        return model_snapshot(subject.model) | {"stream": subject.state}
    if isinstance(subject, Model):
        return model_snapshot(subject)
    raise UsageError(f"Expected a Model, Trainer or Stream to save, but got {subject!r:.80}.")


def write_snapshot(
    snapshot: Snapshot,
    path: PathLike,
    *,
    format: str | None = None,
    backup: bool = False,
    **options: object,
) -> None:
    """Write a snapshot atomically, in the format that the suffix or `format` picks."""
    service(ProtectCheckpoints)(path := _as_path(path))
    if isinstance(snapshot.get("metadata"), dict) and not path.is_dir():
        snapshot = snapshot | {"metadata": shareable(snapshot["metadata"])}
    writer_for(path, format, options).save(snapshot, path, backup=backup)


def read_snapshot(path: PathLike, *, format: str | None = None, **options: object) -> Snapshot:
    """Return the snapshot in a file or run folder, as it was stored."""
    reader = reader_for(path := _as_path(path), format, **options)
    try:
        return read_in_turn(path, lambda: reader.read(path))
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror or error}.") from error


def save(
    subject: Model | Trainer | Stream, path: PathLike, *, backup: bool = False, **options: Any
) -> None:
    """Save atomically. The suffix picks the format, which takes any other `options`.

    With `backup`, a file that is replaced stays as `path` plus `.bak`. If `path` is a trainer's
    run folder, it gains a checkpoint.
    """
    write_snapshot(take_snapshot(subject), path, backup=backup, **options)


def load(
    path: PathLike,
    *,
    precision: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> Model:
    """Return the model in a file or run folder (`version=`), with the weights meant for use."""
    snapshot = read_snapshot(path, **options)
    return model_from_snapshot(snapshot, precision=precision, backend=backend, threads=threads)


def load_trainer(
    path: PathLike,
    *,
    precision: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
    strategy: Strategy | str | None = None,
    **options: Any,
) -> Trainer:
    """Return the trainer in a file or run folder, with its live weights, state and progress."""
    snapshot = read_snapshot(path, **options)
    if "trainer" not in snapshot:
        raise FileError(f"{path} holds no training state. Use tapeloom.load, and make a Trainer.")
    return trainer_from_snapshot(
        snapshot, precision=precision, backend=backend, threads=threads, strategy=strategy
    )


def trainer_from_snapshot(
    snapshot: Snapshot,
    *,
    precision: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
    strategy: Strategy | str | None = None,
) -> Trainer:
    """Build the trainer that a snapshot holds, with its live weights, state and progress."""
    snapshot = upgrade(snapshot)
    model = model_from_snapshot(
        snapshot, live=True, precision=precision, backend=backend, threads=threads
    )
    if isinstance(strategy, str):  # A mistake in this name is not the file's.
        strategy = registry.find("strategies", strategy)()
    with well_formed():
        settings = rebuild(snapshot["trainer"]["settings"])
        settings["plan"] = Plan(**settings["plan"])
        trainer = Trainer(model, **settings, strategy=strategy)
    trainer.restore(snapshot | {"precision": precision} if precision else snapshot)
    return trainer


def load_stream(path: PathLike, **options: Any) -> Stream:
    """Return a saved stream, with its model and state. It takes the options of `load`."""
    placement = {key: options.pop(key, None) for key in ("precision", "backend", "threads")}
    snapshot = read_snapshot(path, **options)
    if "stream" not in snapshot:
        raise FileError(f"{path} holds no stream. Use tapeloom.load(path).stream().")
    snapshot = upgrade(snapshot, optimizer=False)
    stream = model_from_snapshot(snapshot, **placement).stream()
    with well_formed():
        stream.state = snapshot["stream"]
    return stream


@attrs.frozen
class WeightReport(Picklable):
    """What `load_weights` did, by parameter name.

    Attributes:
        loaded: Copied into the model.
        missing: In the model but not the file.
        unused: In the file but not the model.
        mismatched: In both, with (stored, needed) shapes that differ.
    """

    loaded: tuple[str, ...]
    missing: tuple[str, ...]
    unused: tuple[str, ...]
    mismatched: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]


def load_weights(
    model: Model,
    path: PathLike | Model | Mapping[str, ArrayLike],
    *,
    partial: bool = False,
    **options: object,
) -> WeightReport:
    """Copy weights into `model` by name, from a file, another model or a dict of arrays.

    Unless `partial`, all must match or none is copied.
    """
    checked("The model to load weights into", model, Model)
    return service(LoadWeights)(model, path, partial, options)


class ProtectCheckpoints(Protocol):
    def __call__(self, path: PathLike) -> None: ...


class LoadWeights(Protocol):
    def __call__(
        self,
        model: Model,
        origin: PathLike | Model | Mapping[str, ArrayLike],
        partial: bool,
        options: Mapping[str, Any],
    ) -> WeightReport: ...
