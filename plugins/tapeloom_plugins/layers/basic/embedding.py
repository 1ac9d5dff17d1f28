"""Looking up a vector for each token id."""

import attrs

import tapeloom as tl
from tapeloom.extend import Symbolic


@attrs.frozen
class Embedding(tl.Layer):
    """y = W[ids], from (...) to (..., width), with W of shape (vocabulary, width)."""

    vocabulary: tl.Positive[int]
    width: tl.Positive[int]
    initializer: tl.Initializer | str = "normal"

    backward_reads = ("inputs",)

    def output(self, ids: tl.Spec) -> tl.Spec:
        if ids.dtype.kind not in "iu":
            raise tl.UsageError(
                f"expects token ids, but got {ids.dtype}. Give the Input dtype='int64'."
            )
        return tl.Spec((*ids.shape, self.width), tl.Spec.FLOAT)

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def parameters(self, ids: tl.Spec) -> dict[str, tl.Parameter]:
        return {"weight": tl.Parameter((self.vocabulary, self.width), self.initializer)}

    def check_ids(self, ids: tl.Array) -> None:
        """Refuse an id that has no row."""
        low, high = int(ids.min()), int(ids.max())
        if low < 0 or high >= self.vocabulary:
            raise tl.UsageError(
                f"expects token ids from 0 to {self.vocabulary - 1}, but got "
                f"{low if low < 0 else high}. Check the ids, or enlarge the vocabulary."
            )

    def forward(self, call: tl.Call) -> None:
        ids = call.input
        if isinstance(ids, Symbolic):  # A formula checks the range, but counts back from -1.
            ids = call.xp.where(ids < 0, self.vocabulary, ids.astype("int64"))
        else:
            self.check_ids(ids)
        call.xp.take(call.parameters["weight"], ids, axis=0, out=call.output)

    def backward(self, call: tl.Call) -> None:
        xp, gradient = call.xp, call.parameter_gradients["weight"].reshape(-1)
        gradient.fill(0)
        # Scattering single elements is several times faster in NumPy than scattering rows.
        starts = call.input.reshape(-1, 1).astype("int64") * self.width
        places = starts + xp.arange(self.width)
        xp.add.at(gradient, places.reshape(-1), call.output_gradient.reshape(-1))
