"""Running a model over ids, as `model.metadata["text"]` describes it."""

import math
from collections.abc import Iterator

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import checked, migrate
from tapeloom_plugins.tasks.text.alphabet import Alphabet

_VERSION = 1
_CHUNK_LOGITS = 1 << 18  # Bounds memory, however long the text is.
_LONGEST_CHUNK = 1024
# recur's rule: a probability under 1e-30 costs 100 bits, so one surprise cannot swamp a score.
_SURPRISE, _SURPRISE_COST = -math.log2(1e-30), 100.0


def describe_text(alphabet: Alphabet) -> dict[str, object]:
    """Return `metadata["text"]` for a model that has one class."""
    return {
        "version": _VERSION,
        "alphabet": attrs.asdict(alphabet),
        "classes": [],
        "input_shift": 0,
    }


class Predictor:
    """A model from ids, or their one-hot vectors, to a block of logits for each class."""

    def __init__(self, model: tl.Model) -> None:
        if "text" not in model.metadata:
            raise tl.UsageError(
                "This is not a text model: it stores no alphabet. "
                "Make one with `tapeloom text train`."
            )
        self.model = model
        try:
            saved = dict(model.metadata["text"])
            saved = migrate("text", saved, saved["version"], _VERSION)
            self.alphabet = Alphabet(**saved["alphabet"])
            self.classes: tuple[str, ...] = checked("classes", saved["classes"], tuple[str, ...])
            self._shift: int = checked("input_shift", saved["input_shift"], tl.NonNegative[int])
            (self._input,) = model.graph.inputs
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise tl.FileError(f"The model's text settings are not valid: {error}") from error
        self._blocks = len(self.classes) or 1

    def one_hot_ids(self) -> tl.Array | None:
        """Return the id that sets each input, or None if the model takes the ids themselves."""
        if np.dtype(self._input.dtype or self.model.dtype).kind != "f":
            return None
        return np.arange(int(self._input.shape[-1] or 0)) + self._shift

    def inputs(self, ids: tl.Array) -> tl.Array:
        """Return what the model takes for these ids."""
        if (positions := self.one_hot_ids()) is None:
            return ids
        return np.equal(ids[..., None], positions).astype(self.model.dtype)

    def bits(self, ids: tl.Array, *, skip: int = 0, rows: int = 1) -> tl.Array:
        """Return the bits per character of `ids[1 + skip :]`, under each of the model's classes.

        More `rows` cut the text into parts that run side by side, each from zero state. That is
        faster, and a little pessimistic.
        """
        length = (len(ids) - 1) // rows
        given, wanted = (ids[at : at + rows * length].reshape(rows, length) for at in (0, 1))
        total = np.zeros(self._blocks)
        for start, logits in self._feed(self.model.stream(), given):
            targets = wanted[:, start : start + logits.shape[1], None, None]
            logits -= logits.max(axis=-1, keepdims=True)
            chosen = np.take_along_axis(logits, targets, axis=-1)[..., 0]
            costs = (np.log(np.exp(logits).sum(axis=-1)) - chosen) / math.log(2)
            costs[costs > _SURPRISE] = _SURPRISE_COST
            total += costs[:, max(0, skip - start) :].sum(axis=(0, 1), dtype=np.float64)
        return total / (rows * (length - skip))

    def draw(
        self, prompt: tl.Array, block: int, temperature: float, random: np.random.Generator
    ) -> Iterator[int]:
        """Yield ids without end, each drawn given `prompt` and those before it."""
        stream, ids, alphabet = self.model.stream(), prompt[None], self.alphabet
        while True:
            for _, logits in self._feed(stream, ids):
                last = logits[0, -1, block].astype(np.float64)
            if alphabet.placeholder is not None:
                last[alphabet.placeholder] = -np.inf
            # The largest of the logits plus Gumbel noise is a draw from their softmax.
            choice = int(np.argmax(last + temperature * random.gumbel(size=len(last))))
            yield choice
            ids = np.array([[choice]])

    def _feed(self, stream: tl.Stream, ids: tl.Array) -> Iterator[tuple[int, tl.Array]]:
        """Yield each chunk's start, and its logits as (row, time, class, symbol)."""
        width = self._blocks * len(self.alphabet)
        size = min(max(1, _CHUNK_LOGITS // (width * len(ids))), max(32, _LONGEST_CHUNK // len(ids)))
        for start in range(0, ids.shape[1], size):
            chunk = ids[:, start : start + size]
            logits = stream.feed(self.inputs(chunk))
            if np.shape(logits) != (*chunk.shape, width):
                raise tl.UsageError(
                    f"A model with this alphabet should give outputs of shape "
                    f"{(*chunk.shape, width)}, but this one gives {np.shape(logits)}."
                )
            if not np.isfinite(logits).all():
                raise tl.NonFiniteError("The model's outputs are not finite. Check its weights.")
            yield start, logits.reshape(*chunk.shape, self._blocks, -1)
