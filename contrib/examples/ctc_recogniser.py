"""Recognise words from frames, with no timing in the training data.

    python contrib/examples/ctc_recogniser.py

The data is made up: each letter is a noisy sound that lasts two to four frames, between pauses.
"""

import argparse

import numpy as np

import tapeloom as tl

LETTERS, FEATURES = 8, 12
BLANK = 0


def utterances(count: int, random: np.random.Generator) -> tuple[list[tl.Array], list[list[int]]]:
    """Return recordings of shape (frames, features), and the letters of each, numbered from 1."""
    sounds = np.random.default_rng(0).standard_normal((LETTERS + 1, FEATURES))
    words = [random.integers(1, LETTERS + 1, random.integers(2, 6)).tolist() for _ in range(count)]
    recordings = []
    for word in words:
        timed = [sound for letter in word for sound in [letter] * random.integers(2, 5) + [BLANK]]
        recordings.append(random.normal(sounds[timed], 0.6))
    return recordings, words


def main() -> None:
    """Train a bidirectional GRU, and print how many unseen words it spells right."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    random = np.random.default_rng(1)

    frames = tl.Input("frames", ("batch", "time", FEATURES))
    hidden = tl.layers.GRU(32, bidirectional=True)(frames)
    model = tl.Model(frames, tl.layers.Dense(LETTERS + 1)(hidden))
    ctc = tl.losses.CTC(blank=BLANK)
    trainer = tl.Trainer(model, ctc, tl.optimizers.Adam(0.01), clip_norm=1.0)
    trainer.fit(utterances(2000, random), max_steps=options.steps)

    recordings, words = utterances(200, random)
    logits = model.predict(recordings)
    for method, beam in (("Greedy", None), ("Beam", 8)):
        pairs = zip(ctc.decode(logits, beam=beam), words, strict=True)
        print(f"{method} decoding: {np.mean([found == word for found, word in pairs]):.1%}")


if __name__ == "__main__":
    main()
