"""Find the names in sentences with a bidirectional LSTM and a CRF.

    python contrib/examples/crf_tagger.py

The data is made up. People and places have the same names, so only the words around one tell which
it is. A name's first word is tagged B, its other words I, and all other words O.
"""

import argparse

import numpy as np

import tapeloom as tl

TAGS = ["O", "B-person", "I-person", "B-place", "I-place"]
NAMES = ["Ash", "Brook", "Dale", "Glen", "Heath", "Lee"]
PHRASES = ["ask person", "person said so", "go to place", "place is far", "and then", "today"]
WORDS = sorted({*NAMES, *" ".join(PHRASES).split()})


def sentences(count: int, random: np.random.Generator) -> tuple[list[list[int]], list[list[int]]]:
    """Return each sentence's words and its tags, as positions in `WORDS` and `TAGS`."""
    words, tags = [], []
    for _ in range(count):
        tagged = []
        for word in " and ".join(random.choice(PHRASES, random.integers(1, 4))).split():
            if f"B-{word}" in TAGS:
                first, *others = random.choice(NAMES, random.integers(1, 4))
                tagged += [(first, f"B-{word}"), *((other, f"I-{word}") for other in others)]
            else:
                tagged.append((word, "O"))
        words.append([WORDS.index(word) for word, _ in tagged])
        tags.append([TAGS.index(tag) for _, tag in tagged])
    return words, tags


def main() -> None:
    """Train the tagger, and print how many unseen sentences it tags without a mistake."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    random = np.random.default_rng(0)

    ids = tl.Input("words", ("batch", "time"), "int64")
    embedded = tl.layers.Dropout(0.1, shared_axes=1)(tl.layers.Embedding(len(WORDS), 16)(ids))
    hidden = tl.layers.LSTM(32, bidirectional=True)(embedded)
    model = tl.Model(ids, tl.layers.CRFScores()(tl.layers.Dense(len(TAGS))(hidden)))
    crf = tl.losses.CRF()
    trainer = tl.Trainer(model, crf, tl.optimizers.Adam(0.01))
    trainer.fit(sentences(2000, random), max_steps=options.steps)

    words, tags = sentences(200, random)
    found = crf.decode(model.predict(words))
    print(*(f"{WORDS[word]}/{TAGS[tag]}" for word, tag in zip(words[0], found[0], strict=True)))
    right = [path == truth for path, truth in zip(found, tags, strict=True)]
    print(f"Sentences without a mistake: {np.mean(right):.1%}")


if __name__ == "__main__":
    main()
