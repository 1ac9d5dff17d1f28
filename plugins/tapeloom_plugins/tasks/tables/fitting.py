"""A whole fit: rounds that are validated, and then the refit."""

from collections.abc import Callable
from typing import NamedTuple, Unpack

import tapeloom as tl
from tapeloom_plugins.tasks.shared.options import FitOptions
from tapeloom_plugins.tasks.tables.refit import Refit
from tapeloom_plugins.tasks.tables.training import Batches
from tapeloom_plugins.tasks.tables.validation import Validation


class TableFit(NamedTuple):
    """What one call of `fit` came to.

    Attributes:
        outputs: For the held-out rows, from the best weights that never trained on them.
        is_refitted: Whether the run has ended with a refit.
        refit_steps: The steps of it that this call took.
    """

    outputs: tl.Array | None
    is_refitted: bool
    refit_steps: int


def fit(
    trainer: tl.Trainer,
    data: Batches,
    new_trainer: Callable[[], tl.Trainer],
    *,
    on_best: Callable[[tl.Array], None] | None = None,
    **options: Unpack[FitOptions],
) -> TableFit:
    """Train. `new_trainer` makes one like `trainer`, and `options` are those of `Trainer.fit`.

    A total of steps or epochs takes the place of the recipe's `rounds`, `patience` and `refit`.
    """
    stops = options.get("max_steps") is None and options.get("max_epochs") is None
    validation = Validation(data, stops, on_best)
    refit = Refit(validation, new_trainer)
    own = [validation, refit] if data.recipe.refit else [validation]
    if options.get("checkpoints") is not None and options.get("save_every") is None:
        options["save_every"] = data.round
    options["callbacks"] = [*own, *options.get("callbacks", ())]
    trainer.fit(data, validate_every=data.round, **options)
    outputs = None if data.validation is None else validation.best_outputs(trainer)
    return TableFit(outputs, refit.is_done, refit.steps)
