"""Layers that the graph edits insert."""

import attrs

import tapeloom as tl


@attrs.frozen
class RepeatRows(tl.Layer):
    """A layer that repeats one row for every row of a batch.

    It is called on (x, like). x has size 1 on `axis`, and is repeated along it to the size that
    `like` has on `like_axis`.
    """

    axis: tl.NonNegative[int] = 0
    like_axis: tl.NonNegative[int] = 0

    shape_inputs = (1,)

    def output(self, x: tl.Spec, like: tl.Spec) -> tl.Spec:
        if x.shape[self.axis] != 1:
            raise tl.UsageError(f"expects size 1 on axis {self.axis}, but got shape {x.shape}.")
        rows = like.shape[self.like_axis]
        return x.with_shape(*x.shape[: self.axis], rows, *x.shape[self.axis + 1 :])

    def mixed_axes(self, position: int, *inputs: tl.Spec) -> tuple[int, ...]:
        return ()

    def forward(self, call: tl.Call) -> None:
        call.output[...] = call.input


@attrs.frozen
class SumOfSquares(tl.Layer):
    """Σ x² over every element of every input, with shape (1,): a penalty on weights.

    With `once`, the processes that share a batch each give their share, so that their sum counts
    the penalty once.
    """

    once: bool = False

    backward_reads = ("inputs",)

    def output(self, first: tl.Spec, *others: tl.Spec) -> tl.Spec:
        if any(spec.dtype.kind != "f" for spec in (first, *others)):
            raise tl.UsageError("expects floats.")
        return first.with_shape(1)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"sharers": tl.Scratch((1,))}

    def forward(self, call: tl.Call) -> None:
        sharers = call.scratch["sharers"]
        sharers.fill(1)
        if self.once:
            call.sum_across_ranks(sharers)
        call.output[...] = sum(x.ravel() @ x.ravel() for x in call.inputs) / sharers

    def backward(self, call: tl.Call) -> None:
        factor = 2 * call.output_gradient[0] / call.scratch["sharers"][0]
        for x, gradient in zip(call.inputs, call.input_gradients, strict=True):
            if gradient is not None:
                call.xp.multiply(x, factor, out=gradient)
