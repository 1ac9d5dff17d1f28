"""A decoder that attends to a memory and feeds back what it read, as in Luong et al. (2015)."""

import numpy as np

import tapeloom as tl

LOSS = "cross_entropy"
WORDS, UNITS = 32, 64


def build(**options: object) -> tl.Model:
    """Return a model from a memory, (batch, places, units), and words to next words' logits."""
    memory = tl.Input("memory", ("batch", "places", UNITS))
    words, layers = tl.Input("words", ("batch", "time"), "int64"), tl.layers

    def step(state, word):
        h = layers.Dense(UNITS, "tanh")(np.concatenate([*state, word], 1), name="mix")
        attention = layers.Softmax()(np.einsum("bpu,bu->bp", memory, h) / UNITS**0.5)
        context = np.einsum("bp,bpu->bu", attention, memory)
        return (h, context), np.concatenate([h, context], 1)

    embedded = layers.Embedding(WORDS, 16)(words, name="embedding")
    _, read = tl.scan(step, (np.zeros(UNITS), np.zeros(UNITS)), embedded, name="decoder")
    return tl.Model([memory, words], layers.Dense(WORDS)(read, name="head"), **options)


def data(rows: int, time: int, places: int = 20) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return random sentences, and memories of their words."""
    random = np.random.default_rng(0)
    words, codes = random.integers(WORDS, size=(rows, time + 1)), random.normal(size=(WORDS, UNITS))
    return {"memory": codes[words[:, np.arange(places) % time]], "words": words[:, :-1]}, words[
        :, 1:
    ]
