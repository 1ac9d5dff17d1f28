"""Reverse lists of digits with an encoder, and a decoder that attends to it.

    python contrib/examples/encoder_decoder.py

The two train as one model, which is given each right digit before it predicts the next. Then they
are taken apart, and the decoder runs a step at a time on its own predictions.
"""

import argparse

import numpy as np

import tapeloom as tl

MARK = 10  # The token that starts and ends an answer.
WIDTH, LONGEST = 48, 8


def questions(count: int, random: np.random.Generator) -> list[list[int]]:
    """Return lists of digits of different lengths."""
    lengths = random.integers(3, LONGEST + 1, count)
    return [random.integers(10, size=length).tolist() for length in lengths]


def answer(encoder: tl.Model, decoder: tl.Model, digits: list[int]) -> list[int]:
    """Decode greedily, until the decoder gives the mark."""
    encoded, stream, tokens = encoder.predict(np.array([digits])), decoder.stream(), [MARK]
    for _ in range(LONGEST + 1):
        tokens.append(int(stream.step({"previous": tokens[-1:], **encoded}).argmax()))
        if tokens[-1] == MARK:
            break
    return tokens[1:-1]


def main() -> None:
    """Train the model, and print how many unseen lists it reverses without a mistake."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    random = np.random.default_rng(0)

    source = tl.Input("source", ("batch", "digits"), "int64")
    embedded = tl.layers.Embedding(10, 16)(source)
    memory, summary = tl.layers.GRU(WIDTH // 2, bidirectional=True, return_state=True)(embedded)
    previous = tl.Input("previous", ("batch", "time"), "int64")
    embedded = tl.layers.Embedding(MARK + 1, 16)(previous)
    hidden = tl.layers.GRU(WIDTH)(embedded, initial_state=summary)
    hidden = hidden + tl.layers.MultiHeadAttention(heads=2)(hidden, memory)
    model = tl.Model([source, previous], tl.layers.Dense(MARK + 1)(hidden))

    lists = questions(8000, random)
    inputs = {"source": lists, "previous": [[MARK, *digits[::-1]] for digits in lists]}
    targets = [[*digits[::-1], MARK] for digits in lists]
    optimizer, schedule = tl.optimizers.Adam(0.01), tl.schedules.Cosine(options.steps)
    trainer = tl.Trainer(model, "cross_entropy", optimizer, schedule=schedule, clip_norm=1.0)
    trainer.fit((inputs, targets), max_steps=options.steps)

    encoder = model.submodel(source, {"memory": memory, "summary": summary})
    decoder = model.submodel({"previous": previous, "memory": memory, "summary": summary})
    right = [answer(encoder, decoder, digits) == digits[::-1] for digits in questions(100, random)]
    print(f"Reversed without a mistake: {np.mean(right):.1%}")


if __name__ == "__main__":
    main()
