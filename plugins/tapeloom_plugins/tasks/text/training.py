"""A text run: its data, its averaged weights and their validation."""

import hashlib
import math
import os
from collections.abc import Iterator
from typing import Unpack

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy
from tapeloom_plugins.formats.recur.alphabets import folds_capitals
from tapeloom_plugins.tasks.shared.averaging import GrowingAverage, averaged_weights
from tapeloom_plugins.tasks.shared.notes import tell
from tapeloom_plugins.tasks.shared.options import FitOptions, Placement
from tapeloom_plugins.tasks.shared.run_folder import saved_model
from tapeloom_plugins.tasks.text.alphabet import Alphabet
from tapeloom_plugins.tasks.text.predictor import Predictor
from tapeloom_plugins.tasks.text.recipe import TextRecipe
from tapeloom_plugins.training.monitoring import ScoreKeeper, copied
from tapeloom_plugins.training.sources.streams import Streams

_SHORTEST_TEXT = 20
_BEYOND_ANY_TEXT = 2**40  # A larger size trains alike, but could overflow NumPy's integers.
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 50_000
_FEWEST_STEPS_BETWEEN_RECORDS = 25


class TextRun:
    """A model, its trainer and its data, ready to start or to resume from `folder`.

    Attributes:
        training: The ids to train on.
        validation: The ids to validate on: by default the end of the text.
    """

    def __init__(
        self,
        text: str,
        validation: str | None,
        recipe: TextRecipe,
        folder: str | os.PathLike[str] | None,
        *,
        strategy: Strategy | str | None = None,
        **model_options: Unpack[Placement],
    ) -> None:
        self.recipe, self.folder = recipe, folder
        self.alphabet = _stored_alphabet(folder, recipe) or recipe.alphabet(text)
        ids, unseen = self.alphabet.encode(text)
        if len(ids) < _SHORTEST_TEXT:
            raise tl.UsageError(
                f"Training needs at least {_SHORTEST_TEXT} characters, but got {len(ids)}."
            )
        if validation is None:
            held_out = max(2, min(int(len(ids) * _HELD_OUT_SHARE), _MOST_HELD_OUT))
            self.training, self.validation = ids[:-held_out], ids[-held_out:]
        else:
            self.training, self.validation = ids, self.alphabet.encode(validation)[0]
        if len(self.validation) < 2:
            raise tl.UsageError("Validation needs at least 2 characters.")
        self.trainer = recipe.trainer(recipe.model(self.alphabet, **model_options), strategy)
        if not self.trainer.strategy.rank:
            tell_of_unseen(unseen, "The training text", " See --max-symbols.")

    def fit(self, **options: Unpack[FitOptions]) -> None:
        """Train to the limits given or, with none, for as long as the recipe says."""
        recipe, limits = self.recipe, ("max_steps", "max_epochs", "max_seconds")
        unlimited = all(options.get(limit) is None for limit in limits)
        epoch = math.ceil(len(self.training) / (recipe.streams * recipe.interval))
        every = min(recipe.validate_every, max(epoch, _FEWEST_STEPS_BETWEEN_RECORDS))
        validation = TextValidation(self.validation, recipe.patience if unlimited else None)
        if unlimited:
            options["max_steps"] = max(recipe.steps, recipe.epochs * epoch)
        if self.folder is not None:
            options |= {
                "checkpoints": self.folder,
                "save_every": options.get("save_every") or every,
            }
        own = GrowingAverage(recipe.averaging), validation
        options["callbacks"] = [*own, *options.get("callbacks", ())]
        streams = _TextStreams(self.training, self.validation, recipe, len(self.alphabet))
        self.trainer.fit(streams, validate_every=every, **options)


def tell_of_unseen(count: int, what: str, advice: str = "") -> None:
    """Say that a text has characters outside the alphabet, if it has."""
    if count:
        note = f"{what} has characters outside the alphabet, {count:,} in all, which read alike."
        tell([note + advice])


def _stored_alphabet(folder: str | os.PathLike[str] | None, recipe: TextRecipe) -> Alphabet | None:
    """Return the alphabet of the run in `folder`, if there is one.

    A run keeps its first alphabet, so that new text cannot change what an id means.
    """
    if (model := saved_model(folder)) is None:
        return None
    if "text" not in model.metadata:
        raise tl.UsageError(f"{folder} holds a run that is not of text. Use another run folder.")
    predictor = Predictor(model)
    alphabet, recur = predictor.alphabet, predictor.one_hot_ids() is not None
    lowercase = folds_capitals(alphabet.symbols, alphabet.aliases) if recur else alphabet.lowercase
    rules = {"recur": recur, "lowercase": lowercase, "collapse_space": alphabet.collapse_space}
    for rule, stored in rules.items():
        if stored not in (None, getattr(recipe, rule)):
            raise tl.UsageError(
                f"The run in {folder} has {rule}={stored}, which is part of its "
                "alphabet and cannot change. To start afresh, use another run folder."
            )
    return alphabet


class _TextStreams(Streams):
    """The training text as parallel streams.

    Their identity includes the validation text and the averaging, so that a run does not resume
    unnoticed with other ones.
    """

    def __init__(
        self, training: tl.Array, validation: tl.Array, recipe: TextRecipe, symbols: int
    ) -> None:
        streams, interval = (min(n, _BEYOND_ANY_TEXT) for n in (recipe.streams, recipe.interval))
        super().__init__(
            training[:-1], training[1:], streams=streams, interval=interval, shuffle=True
        )
        self._one_hot = np.eye(symbols, dtype="float32") if recipe.recur else None
        self._identity = {
            "text": _digest(training),
            "validation_text": _digest(validation),
            "averaging": recipe.averaging,
            "streams": recipe.streams,
            "interval": recipe.interval,
        }

    def identity(self) -> dict[str, object]:
        return self._identity

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        batches, one_hot = super().resume(epoch, random, start), self._one_hot
        if one_hot is None:
            return batches
        return (attrs.evolve(batch, inputs=one_hot[batch.inputs]) for batch in batches)


def _digest(ids: tl.Array) -> str:
    return f"{len(ids):,} characters ({hashlib.sha256(ids.astype('<i4').data).hexdigest()[:12]})"


@attrs.define
class TextValidation(ScoreKeeper):
    """Score the averaged weights at each record, and fall back on the best once they worsen.

    While scores improve, the best so far wait as `kept["peak"]`, so that a run which stops
    between records gives its newer average. After a worse score they become `kept["best"]`.
    """

    ids: tl.Array
    patience: int | None
    _predictor: Predictor = attrs.field(init=False)

    def state(self) -> dict[str, float]:
        return {"lowest": self._score, "waited": self._waited}

    def restore(self, state: dict[str, float]) -> None:
        self._score, self._waited = state["lowest"], int(state["waited"])

    def on_start(self, trainer: tl.Trainer) -> None:
        self._predictor = Predictor(trainer.model.clone())

    def on_record(self, trainer: tl.Trainer, record: dict[str, float]) -> None:
        kept, scored = trainer.kept, self._predictor.model.parameters
        weights = averaged_weights(trainer)
        for name, array in weights.items():
            scored[name] = array
        rows = min(32, 1 + len(self.ids) // 1024)
        bits = float(self._predictor.bits(self.ids, rows=rows)[0])
        record["bits_per_char"] = record["loss"] / math.log(2)
        record.update(validation_loss=bits * math.log(2), validation_bits_per_char=bits)
        if self._observe(bits):
            kept.pop("best", None)
            kept["peak"] = copied(weights)
        elif "peak" in kept:
            kept["best"] = kept.pop("peak")

    def should_stop(self, trainer: tl.Trainer) -> bool:
        return self._out_of_patience(self.patience)
