"""The attention kernel against the layer's own code."""

import tracemalloc

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal

pytest.importorskip("numba")


@pytest.mark.parametrize("seed", range(24))
def test_attention(agree, seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    batch, heads, features = pick(1, 3), pick(1, 2), pick(1, 5, 12, 70)
    queries, causal, is_self = pick(1, 7, 20, 150), pick(True, False), pick(True, False)
    keys = queries if is_self else pick(1, 9, 70, 300)
    arrays = {"query": normal(batch, queries, heads * features)}
    if not is_self:
        widths = pick((3, 4), (heads * features,) * 2)
        arrays["key"], arrays["value"] = (normal(batch, keys, n, seed=n) for n in widths)
    if pick(True, False):
        arrays["lengths"] = random.integers(keys + 1, size=batch)
        for name in () if is_self else ("key", "value"):
            arrays[name][np.arange(keys) >= arrays["lengths"][:, None]] = np.nan
    if shape := pick((), (), (batch, keys), (1, keys), (batch, queries, keys), (1, queries, keys)):
        arrays["mask"] = random.random(shape) < 0.6
    window = pick(None, 1, 5, 80) if causal else None
    layer = tl.layers.MultiHeadAttention(
        heads, causal, pick(0.0, 0.3), pick(True, False), window=window
    )
    inputs = {name: tl.Input(name, x.shape, x.dtype) for name, x in arrays.items()}
    model = tl.Model(list(inputs.values()), layer(**inputs), backend="numba", threads=pick(1, 2))
    model.parameters.flat[:] += 0.05 * normal(model.parameters.flat.size)
    agree(model, arrays, training=pick(True, True, False))


def test_memory_is_in_proportion_to_the_length():
    def needed(length):
        layer = tl.layers.MultiHeadAttention(2, causal=True)
        model = chain(("batch", "time", 8), layer, backend="numba")
        tracemalloc.start()
        tape = model.tape(training=True)
        tape.backward(tape.forward(normal(1, length, 8)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    needed(100)  # This compiles.
    assert needed(2000) < 4.5 * needed(500)
