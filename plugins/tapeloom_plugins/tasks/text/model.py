"""The public face of a character model."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy, checked, suggest
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.shared.curves import model_with_curve
from tapeloom_plugins.tasks.shared.sizes import check_fits
from tapeloom_plugins.tasks.text.predictor import Predictor
from tapeloom_plugins.tasks.text.recipe import TextRecipe
from tapeloom_plugins.tasks.text.training import TextRun, tell_of_unseen


@attrs.frozen
class TextScore(Picklable):
    """How well a model predicts a text.

    Attributes:
        bits_per_char: The mean of -log₂ p(character | those before it).
        characters: How many were predicted.
        unseen: How many of the text's characters are outside the alphabet and its aliases.
        class_name: For a multi-class model, the class that `bits_per_char` is of.
        classes: For such a model, the bits per character under each class.
    """

    bits_per_char: float
    characters: int
    unseen: int
    class_name: str | None
    classes: dict[str, float]


class TextModel(Picklable):
    """A model of text, whose `metadata["text"]` holds its alphabet and folding rules.

    Attributes:
        model: The network, for `tl.save` and the like.
        symbols: The character that each id stands for.
        classes: The names of a multi-class model's classes; otherwise empty.
    """

    def __init__(self, model: tl.Model) -> None:
        self.model: tl.Model = checked("A TextModel's model", model, tl.Model)
        self._predictor = Predictor(model)
        self.symbols, self.classes = self._predictor.alphabet.symbols, self._predictor.classes

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_predictor": None}  # So that a pickle names no private class.

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._predictor = Predictor(self.model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "TextModel":
        """Return the text model in a file or run folder. `options` are those of `tl.load`."""
        return cls(tl.load(path, **options))

    @classmethod
    def train(
        cls,
        text: str,
        *,
        validation: str | None = None,
        recipe: TextRecipe | None = None,
        run: str | os.PathLike[str] | None = None,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        max_seconds: float | None = None,
        save_every: int | None = None,
        callbacks: Sequence[tl.Callback] = (),
        allow_changes: bool = False,
        seed: int = 0,
        precision: str | None = None,
        backend: str | None = None,
        threads: int | None = None,
        strategy: Strategy | str | None = None,
    ) -> "TextModel":
        """Train on `text`, saving in and resuming from the folder `run` if one is given.

        Without `validation`, the end of the text is held out. The other options are those of
        `tl.Model`, `tl.Trainer` and its `fit`.
        """
        training = TextRun(
            checked("text", text, str),
            checked("validation", validation, str | None),
            checked("recipe", recipe, TextRecipe | None) or TextRecipe(),
            run,
            seed=seed,
            precision=precision,
            backend=backend,
            threads=threads,
            strategy=strategy,
        )
        training.fit(
            max_steps=max_steps,
            max_epochs=max_epochs,
            max_seconds=max_seconds,
            save_every=save_every,
            callbacks=callbacks,
            allow_changes=allow_changes,
        )
        return cls(model_with_curve(training.trainer))

    def encode(self, text: str) -> tl.Array:
        """Return the ids that the folding rules make of `text`."""
        ids, unseen = self._predictor.alphabet.encode(checked("text", text, str))
        tell_of_unseen(unseen, "The text")
        return ids

    def examples(self, text: str, *, class_name: str | None = None) -> tuple[tl.Array, tl.Array]:
        """Return the inputs and targets, time first, that teach `text` to the model."""
        ids = self.encode(text)
        offset = self._block(class_name) * len(self.symbols)
        return self._predictor.inputs(ids[:-1]), ids[1:] + offset

    def score(self, text: str, *, skip: int = 0, class_name: str | None = None) -> TextScore:
        """Predict each character after the first, and average over all but `skip` of them.

        A multi-class model is scored under `class_name`, or else under the class that fits best.
        """
        skip, block = checked("skip", skip, tl.NonNegative[int]), self._block(class_name)
        ids, unseen = self._predictor.alphabet.encode(checked("text", text, str))
        if len(ids) < skip + 2:
            raise tl.UsageError(
                f"Scoring needs at least {skip + 2} characters, but got {len(ids)}."
            )
        bits = self._predictor.bits(ids, skip=skip)
        block = int(bits.argmin()) if class_name is None else block
        return TextScore(
            float(bits[block]),
            len(ids) - 1 - skip,
            unseen,
            self.classes[block] if self.classes else None,
            dict(zip(self.classes, bits.tolist(), strict=False)),
        )

    def sample(
        self,
        length: int = 500,
        *,
        prompt: str = "",
        temperature: float = 0.8,
        seed: int = 0,
        class_name: str | None = None,
    ) -> str:
        """Return `length` characters that follow `prompt`, or else the start of a line.

        At `temperature` 1 they follow the model's probabilities; at 0 each is the likeliest.
        A multi-class model writes as `class_name`, or else as its first class.
        """
        ids = self.encode(prompt)
        if not len(ids):
            starts = [self.symbols.index(blank) for blank in "\n " if blank in self.symbols]
            ids = np.array(starts[:1] or [len(self.symbols) - 1])
        drawn = self._predictor.draw(
            ids,
            self._block(class_name),
            checked("temperature", temperature, tl.NonNegative[float]),
            np.random.default_rng(checked("seed", seed, tl.NonNegative[int])),
        )
        length = checked("length", length, tl.NonNegative[int])
        check_fits(f"A sample of length {length}", 8 * length)
        return self._predictor.alphabet.decode(list(itertools.islice(drawn, length)))

    def _block(self, class_name: str | None) -> int:
        if class_name is None:
            return 0
        if class_name not in self.classes:
            advice = suggest(class_name, self.classes) if self.classes else "It has no classes."
            raise tl.UsageError(f"The model has no class {class_name!r}. {advice}")
        return self.classes.index(class_name)
