"""Fine-tuning from start to end: measure, train, measure again and write."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import atomic_write, checked
from tapeloom.internal import Picklable
from tapeloom_plugins.display.tables import as_figures
from tapeloom_plugins.formats.runs.outputs import check_output
from tapeloom_plugins.tasks.finetune.anchoring import anchor_for
from tapeloom_plugins.tasks.finetune.mnn_config import read_config
from tapeloom_plugins.tasks.finetune.preparing import (
    PREPARING_OPTIONS,
    PathLike,
    check_options,
    prepare_finetuning,
)
from tapeloom_plugins.tasks.shared.cancelling import was_cancelled

Data: TypeAlias = Sequence[Any] | tl.Batch | tl.Source

DEFAULT_EPOCHS = 10
_ON_TRAINING_ROWS = "On the training rows, which overstate the gain. Validation data would show it."
_LIMITS = ("max_epochs", "max_steps", "max_seconds")
_FIT_OPTIONS = {
    *_LIMITS,
    *("batch_size", "shuffle", "validation", "validate_every"),
    *("callbacks", "checkpoints", "save_every", "allow_changes"),
}


@attrs.frozen
class Finetuned(Picklable):
    """What `finetune` did.

    Attributes:
        model: The weights meant for use, rounded as the file that was written has them.
        trainer: The run, with its history.
        before: The loss and metrics at the start, on the validation data if there was any.
        after: The same figures for `model`.
        cancelled: Whether a `Cancellation` ended the run, in which case nothing was written.
        validated: Whether the figures come from validation data, and not the training rows.
        anchored: Whether the rows were few, so that the outputs were kept near the original's.
    """

    model: tl.Model
    trainer: tl.Trainer = attrs.field(repr=False)
    before: dict[str, float]
    after: dict[str, float]
    cancelled: bool = False
    validated: bool = False
    anchored: bool = False

    def __str__(self) -> str:
        rows = [
            [name, f"{value:.5g}", f"{self.after[name]:.5g}"] for name, value in self.before.items()
        ]
        table = as_figures([["", "before", "after"], *rows])
        return table if self.validated else f"{_ON_TRAINING_ROWS}\n{table}"


def finetune(
    model: tl.Model | tl.Trainer | PathLike,
    data: Data,
    loss: tl.Loss | str | Mapping[str, tl.Loss | str] | None = None,
    *,
    out: PathLike | None = None,
    into: PathLike | None = None,
    anchor: bool = True,
    **options: Any,
) -> Finetuned:
    """Train a copy of a model on `data`, and report its figures before and after.

    Args:
        model: A model or its path, or a prepared trainer, which is trained in place.
        data: Whatever `Trainer.fit` takes.
        loss: As for `prepare_finetuning`.
        out: Where to write the result. A `.tape` holds the trainer too. A run that is
            cancelled writes nothing.
        into: The ONNX file of which `out` is a copy with the new weights. By default `model`,
            where both are ONNX paths.
        anchor: If the rows are few, keep the outputs near the original's, so that the model does
            not forget what the rows do not show.
        **options: Those of `prepare_finetuning`, `Trainer` and `Trainer.fit`. Without a limit,
            the run has 10 epochs.
    """
    check_options("finetune", options, {"anchor", *_FIT_OPTIONS, *PREPARING_OPTIONS})
    fitting = {name: options.pop(name) for name in _FIT_OPTIONS & options.keys()}
    if all(fitting.get(name) is None for name in _LIMITS):
        fitting["max_epochs"] = DEFAULT_EPOCHS
    if isinstance(model, tl.Trainer):
        if loss is not None or options:
            raise tl.UsageError("A trainer has its loss and settings already. Give its model.")
        trainer = model
    else:
        if options.get("config") is not None and "Train" not in read_config(options["config"]):
            raise tl.UsageError(
                "A configuration without the key Train asks for gradients only. Add the key, "
                "or use write_gradients(prepare_finetuning(model, config=...), data, path)."
            )
        trainer = prepare_finetuning(model, loss, **options)
        if into is None and not isinstance(model, tl.Model) and is_onnx(model) and is_onnx(out):
            into = model
    copying: dict[str, Any] = {} if into is None else {"into": into}
    if out is not None:
        reads = model, into, options.get("config")
        trainer.strategy.lead(lambda: check_output(out, fitting.get("checkpoints"), reads=reads))
        trainer.strategy.lead(lambda: _rehearse(trainer, Path(out), copying))
    elif into is not None:
        raise tl.UsageError("into names the file to copy. Give out too, for the copy.")

    scored = data if fitting.get("validation") is None else fitting["validation"]
    batch_size = fitting.get("batch_size", 32)
    before = trainer.evaluate(scored, batch_size=batch_size)
    anchoring, callbacks = None, fitting.get("callbacks") or ()
    folders = [each.folder for each in callbacks if isinstance(each, tl.callbacks.Checkpoints)]
    folder = folders[0] if folders else fitting.get("checkpoints")
    if checked("anchor", anchor, bool) and (batch := _as_batch(data)):
        anchoring = anchor_for(trainer, batch, batch_size, folder)
        fitting["callbacks"] = [anchoring, *callbacks] if anchoring else callbacks
    trainer.fit(data, **fitting)
    best = trainer.best_model()
    # A signal may reach one rank only, and all must agree on whether to save.
    cancelled = trainer.strategy.any(was_cancelled(callbacks))
    if out is not None and not cancelled:
        if Path(out).suffix.lower() == ".tape":
            tl.save(trainer, out)
        else:
            trainer.strategy.lead(lambda: tl.save(best, out, **copying))
        if into is not None and is_onnx(out):  # It may hold fewer bits.
            written = trainer.strategy.lead(
                lambda: tl.load(out, backend="numpy").parameters.copied()
            )
            for name in best.parameters.keys() & written.keys():
                best.parameters[name] = written[name]
    after = _figures_of(best, trainer, scored, batch_size)
    return Finetuned(best, trainer, before, after, cancelled, scored is not data, bool(anchoring))


def write_gradients(trainer: tl.Trainer, data: Data, path: PathLike) -> float:
    """Write `loss` and each `<parameter>::grad` to an `.npz`, and return the loss.

    `data` is one batch: `(inputs, targets)` or a `Batch`. Nothing is updated.
    """
    if Path(path).suffix != ".npz":
        raise tl.UsageError(f"Gradients are written to an .npz file, but got {path}.")
    if (batch := _as_batch(data)) is None:
        raise tl.UsageError(f"Expected (inputs, targets) or a Batch, but got {data!r:.60}.")
    loss, gradients = trainer.gradients(batch)
    arrays = {f"{name}::grad": array for name, array in gradients.items()}

    def write() -> None:
        with atomic_write(path) as file:
            np.savez(file, allow_pickle=False, loss=loss, **arrays)

    trainer.strategy.lead(write)
    return loss


def is_onnx(path: PathLike | None) -> bool:
    """Whether a path is named like an ONNX file."""
    return path is not None and Path(path).suffix.lower() == ".onnx"


def _as_batch(data: Data) -> tl.Batch | None:
    """Return data that is given as arrays, and None for a source."""
    batch = tl.Batch(*data) if isinstance(data, tuple | list) and 1 <= len(data) <= 4 else data
    return batch if isinstance(batch, tl.Batch) else None


def _rehearse(trainer: tl.Trainer, out: Path, copying: Mapping[str, Any]) -> None:
    """Save once now, so that a result that could not be written costs no training."""
    model = trainer.model
    if copying:  # Some quantized files take their own weights back, but no others.
        model = model.clone()
        for group in trainer.groups.values():
            for name in model.parameters.keys() & set(group.parameters):
                model.parameters[name] = model.parameters[name] / 2 + 1e-3
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as folder:
            trial = Path(folder, out.name)
            try:
                tl.save(model, trial, **copying)
            except tl.TapeloomError as error:
                raise type(error)(str(error).replace(str(trial), str(out))) from error
    except OSError as error:
        raise tl.FileError(f"Cannot write {out}: {error.strerror or error}.") from error


def _figures_of(
    model: tl.Model, trainer: tl.Trainer, data: Data, batch_size: int
) -> dict[str, float]:
    """Evaluate the trainer's loss and metrics with another model's weights."""
    # The trainer itself would not do: its optimizer may keep the weights that are evaluated.
    settings = trainer.__getstate__()["arguments"]
    plan = attrs.evolve(trainer.plan, groups={})
    scorer = tl.Trainer(**settings | {"model": model, "optimizer": "sgd", "plan": plan})
    for name in trainer.parameters.keys() - model.parameters.keys():
        scorer.parameters[name] = trainer.parameters[name]
    for name, term in trainer.losses.items():
        scorer.losses[name].scale = term.scale
    return scorer.evaluate(data, batch_size=batch_size)
