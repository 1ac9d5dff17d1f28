"""Examples for the built-ins whose settings and inputs cannot be guessed from annotations."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom.extend import registry
from tapeloom_plugins.tools.conformance.example import Example, Values
from tapeloom_plugins.tools.conformance.guessing import IMAGES, ROWS, SEQUENCES, SIGNALS
from tapeloom_plugins.tools.conformance.training_checks import fit, small_trainer

_FLAGS = Values(ROWS, 0, 2, "bool")


def layers() -> Iterator[Example]:
    """Yield layers whose inputs or settings must fit each other."""
    yield from _dense_and_windowed()
    yield from _arithmetic()
    yield from _shapes()
    yield from _noise_and_norms()
    yield from _sequences()
    yield from _control()


def _dense_and_windowed() -> Iterator[Example]:
    known = tl.layers
    yield Example(known.Dense(4), ROWS)
    yield Example(known.Dense(4, "gelu", bias=False), SEQUENCES)
    yield Example(known.Embedding(7, 4), Values(("batch", "time"), 0, 7, "int64"))
    yield Example(known.Conv(6, 2, stride=2, padding="same", groups=2), ("batch", 2, 3, 4, 5))
    yield Example(known.Conv1d(3, 2, padding=1, dilation=2), ("batch", 4, "time"))
    yield Example(known.Conv1d(3, 3, padding="causal", dilation=2), ("batch", 4, "time"))
    yield Example(known.Conv2d(2, (3, 2), padding=1, bias=False), IMAGES)
    yield Example(known.ConvTranspose(6, 2, groups=2), SIGNALS)
    yield Example(known.ConvTranspose1d(3, 3, stride=2, output_padding=1), ("batch", 4, "time"))
    yield Example(known.ConvTranspose2d(2, (3, 2), stride=2, padding=1), IMAGES)
    yield Example(known.MaxPool(3, stride=2, padding=1, ceil_mode=True), IMAGES)
    yield Example(known.AveragePool(3, stride=2, padding=1, count_include_pad=False), IMAGES)


def _noise_and_norms() -> Iterator[Example]:
    known = tl.layers
    yield Example(known.Dropout(), ROWS)
    yield Example(known.Dropout(0.3, shared_axes=1), SEQUENCES)
    yield Example(known.Noise(), ROWS)
    yield Example(known.GaussianSample(), ROWS, ROWS)
    yield Example(known.GaussianSample(), SEQUENCES, (6,))
    yield Example(known.GroupNorm(2), IMAGES)
    yield Example(known.GroupNorm(2, axis=-1), SEQUENCES)
    yield Example(known.GroupNorm(1, affine=False), ("batch", 4, "time"))


def _arithmetic() -> Iterator[Example]:
    known = tl.layers
    yield Example(known.Add(), SEQUENCES, ("batch", 1, 6), (6,))
    yield Example(known.Multiply(), SEQUENCES, ("batch", 1, 6))
    yield Example(known.Multiply(), ROWS, ROWS)
    yield Example(known.Divide(), ROWS, Values((6,), 0.5, 2))
    yield Example(known.MatMul(), SEQUENCES, ("batch", 6, 2))
    yield Example(known.MatMul(), ROWS, (6,))
    yield Example(known.MatMul(), ("batch", 4, 4), ("batch", 4, 4))
    yield Example(known.Where(), _FLAGS, ROWS, (6,))
    yield Example(known.Clip(-0.5, 1.0), ROWS)
    yield Example(known.Cast("float"), ROWS)
    yield Example(known.Cast("float"), _FLAGS)
    yield Example(known.Cast("int32"), Values(ROWS, -5, 5))
    yield Example(known.Log1p(), Values(ROWS, -0.5, 2))
    yield Example(known.Not(), _FLAGS)
    for reduction in (known.ReduceSum, known.ReduceMean, known.ReduceMax, known.ReduceMin):
        yield Example(reduction(), ROWS)
        yield Example(reduction(keepdims=True), SEQUENCES, np.array([1]))


def _shapes() -> Iterator[Example]:
    known = tl.layers
    yield Example(known.Constant(np.array([0.5, 2.0])))
    yield Example(known.Range(), np.array(1), np.array(9), np.array(3))
    yield Example(known.Reshape((0, -1, 2)), SEQUENCES)
    yield Example(known.Reshape(), ROWS, np.array([0, 2, 3]))
    yield Example(known.Squeeze((1,)), ("batch", 1, 6))
    yield Example(known.Unsqueeze((1, -1)), ROWS)
    yield Example(known.Transpose((1, 2, 0)), SEQUENCES)
    yield Example(known.Expand((1, 4, 6)), ("batch", 1, 6))
    yield Example(known.Slice((1, 5), (4, 0), (1, 2), (1, -2)), SEQUENCES)
    yield Example(known.Split((1, 5)), SEQUENCES)
    yield Example(known.Pad((2, -1, 1, 3), (1, 2), value=0.5), SEQUENCES)
    yield Example(known.Pad((2, 3), (1,), "reflect"), ROWS)
    yield Example(known.CumSum(1), ROWS)
    yield Example(known.CumProd(1), ROWS)
    yield Example(known.CumMax(1), ROWS)
    yield Example(known.LogMel(8000, 16, 1, 3), ("batch", "time"))
    yield Example(known.Windows(2, 2), ROWS)
    yield Example(known.ArgSort(descending=True), ROWS)
    yield Example(known.ReduceProd(1), ROWS)
    yield Example(known.Elementwise("arctan"), ROWS)
    yield Example(known.Gather(axis=1), ROWS, Values((2, 4), -6, 6, "int64"))
    yield Example(known.ScatterND(), (5, 6), np.array([[3], [0]]), (2, 6))
    yield Example(known.ScatterND("add"), (5, 6), Values((7, 1), 0, 5, "int64"), (7, 6))
    yield Example(known.RepeatRows(), (1, 6), ROWS)


def _sequences() -> Iterator[Example]:
    attention, memory = tl.layers.MultiHeadAttention, ("batch", "keys", 4)
    lengths, pairs = Values(("batch",), 0, 5, "int64"), ("batch", "time", "keys")
    yield Example(attention(2), SEQUENCES)
    yield Example(attention(3, causal=True, dropout=0.3), SEQUENCES, None, None, lengths)
    yield Example(attention(bias=False), SEQUENCES, memory, None, None, Values(pairs, 0, 2, "bool"))
    weights, mask = Values(("batch",), 0.5, 2), Values(("batch", "time"), 0, 2, "bool")
    yield Example(tl.losses.CTC(), SEQUENCES, Values(("batch", 2), 1, 6, "int64"), weights)
    yield Example(tl.losses.CTC(5), SEQUENCES, Values(("batch", 1), -1, 5, "int64"), None, mask)
    tags = Values(("batch", "time"), 0, 3, "int64")
    yield Example(tl.losses.CRF(), ("batch", "time", 4, 4), tags, weights, mask)


def _control() -> Iterator[Example]:
    known = tl.layers

    def body(inputs: str, layer: tl.Layer, outputs: str) -> Any:
        """Return a body whose one node makes `y` from `a` and `b`. Each letter names a value."""
        return tuple(inputs), (("node", layer, ("a", "b"), ("y",), ()),), tuple(outputs)

    choice = known.If(body("ab", known.Multiply(), "y"), body("ab", known.Subtract(), "y"))
    yield Example(choice, Values((), 0, 2, "bool"), ROWS, ROWS)
    yield Example(known.Loop(body("ab", known.Multiply(), "yy"), 1, 1), (3, 6), (4, 3, 6))
    scan = known.Scan(body("ab", known.Multiply(), "yy"), ("state",), 1, (True,))
    yield Example(scan, (3, 4, 6), None, None, (3, 6))
    counter = known.LoopCounter(body("ab", known.Less(), "ya"))
    yield Example(counter, np.array(9), np.array(True), np.array(3))


def training() -> Iterator[Example]:
    """Yield the sources, callbacks, schedules and optimizers that need particular arguments."""
    sequence = np.arange(120.0).reshape(60, 2)
    yield Example(
        lambda folder: tl.sources.Streams(sequence, sequence, streams=3, interval=4, shuffle=True)
    )
    yield Example(lambda folder: tl.callbacks.Checkpoints(folder, every=2))
    yield Example(lambda folder: tl.callbacks.EarlyStopping(patience=2))
    yield Example(tl.schedules.ReduceOnPlateau(patience=0))
    yield Example(tl.schedules.WarmUp(3, tl.schedules.Cosine(8)))
    for optimizer in (tl.optimizers.SGD(0.1), tl.optimizers.SGD(0.1, 0.9, 0.01, nesterov=True)):
        yield Example(optimizer)


def files() -> Iterator[Example]:
    """Yield the formats that hold only certain models, each with something that it can hold."""

    def run_folder(folder: Path) -> Path:
        fit(small_trainer(), 3, tl.callbacks.Checkpoints(folder))
        return folder

    x = tl.Input("x", SEQUENCES)
    recurrent = tl.Model(x, tl.layers.Dense(2)(tl.layers.RNN(4, "relu")(x)), backend="numpy")
    yield Example(registry.find("serializers", "tapeloom:RecurNet")(), recurrent)
    yield Example(registry.find("serializers", "tapeloom:RunFolder")(), run_folder)
