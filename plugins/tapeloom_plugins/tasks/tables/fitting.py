"""A whole fit: rounds that are validated, and then the refit."""

from collections.abc import Callable
from typing import Unpack

import tapeloom as tl
from tapeloom_plugins.tasks.shared.options import FitOptions
from tapeloom_plugins.tasks.tables.refit import Refit
from tapeloom_plugins.tasks.tables.training import Batches
from tapeloom_plugins.tasks.tables.validation import Validation


def fit(
    trainer: tl.Trainer,
    data: Batches,
    new_trainer: Callable[[], tl.Trainer],
    *,
    on_best: Callable[[tl.Array], None] | None = None,
    **options: Unpack[FitOptions],
) -> Refit:
    """Train. `new_trainer` makes one like `trainer`, and `options` are those of `Trainer.fit`.

    A total of steps or epochs takes the place of the recipe's `rounds`, `patience` and `refit`.
    The result tells how the run ended, and has its `validation`.
    """
    stops = options.get("max_steps") is None and options.get("max_epochs") is None
    validation = Validation(data, stops, on_best)
    refit = Refit(validation, new_trainer)
    own = [validation, refit] if data.recipe.refit else [validation]
    if options.get("checkpoints") is not None and options.get("save_every") is None:
        options["save_every"] = data.round
    options["callbacks"] = [*own, *options.get("callbacks", ())]
    trainer.fit(data, validate_every=data.round, **options)
    return refit
