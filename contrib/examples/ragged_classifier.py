"""Tell nine speakers apart by utterances of different lengths.

    python contrib/examples/ragged_classifier.py FOLDER

FOLDER holds JapaneseVowels_TRAIN.csv and JapaneseVowels_TEST.csv (Kudo, Toyama and Shimbo, in the
UEA archive). Under a heading, each line is a frame: the utterance's id, the frame's number, its
coefficients, and the speaker.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import tapeloom as tl


def read(path: Path) -> tuple[list[tl.Array], list[str]]:
    """Return each utterance as (frames, coefficients), and each one's speaker."""
    frames: dict[str, list[list[str]]] = {}
    speakers = {}
    with path.open(newline="", encoding="utf-8") as file:
        for utterance, _, *coefficients, speaker in list(csv.reader(file))[1:]:
            frames.setdefault(utterance, []).append(coefficients)
            speakers[utterance] = speaker
    return [np.array(each, "float32") for each in frames.values()], list(speakers.values())


def main() -> None:
    """Train a bidirectional GRU, and print its accuracy on the test file."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    utterances, speakers = read(options.folder / "JapaneseVowels_TRAIN.csv")
    names, labels = np.unique(speakers, return_inverse=True)
    frames = np.concatenate(utterances)

    x = tl.Input("x", ("batch", "time", frames.shape[1]))
    scaled = tl.layers.Dropout(0.1)((x - frames.mean(0)) / frames.std(0))
    hidden = tl.layers.GRU(64, bidirectional=True, noise=0.3)(scaled).mean(1)
    model = tl.Model(x, tl.layers.Dense(len(names))(hidden), seed=options.seed)
    trainer = tl.Trainer(model, "cross_entropy", tl.optimizers.Adam(0.003))
    trainer.fit((utterances, labels), max_steps=options.steps)

    unseen, truth = read(options.folder / "JapaneseVowels_TEST.csv")
    print(f"Accuracy: {np.mean(names[model.predict(unseen).argmax(-1)] == truth):.1%}")


if __name__ == "__main__":
    main()
