"""Spot spoken digits in a continuous recording, 100 ms at a time, and as one streaming ONNX file.

    python contrib/examples/keyword_spotter.py FOLDER

FOLDER has the Free Spoken Digit Dataset's clips, named DIGIT_SPEAKER_TAKE.wav (Zohar Jackson and
the set's speakers, CC BY-SA 4.0). Takes 0 to 4 are the test set. It needs SciPy and the `onnx`
extra, and `pip install onnxruntime`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from scipy.io import wavfile

import tapeloom as tl

RATE, HOP, BANDS = 8000, 160, 24
NOTHING = 10  # The class of a frame in which no word has just ended.
ANSWER = 8  # Frames after a word in which the model is to name it.
Clip = tuple[tl.Array, int]


def with_pause(random: np.random.Generator, sound: tl.Array) -> tl.Array:
    """Return a clip and then 0.3 to 0.6 s of quiet, as whole hops, with a little noise on both."""
    padded = np.pad(sound, (0, -len(sound) % HOP + HOP * random.integers(15, 30)))
    return (padded + random.normal(0, 10 ** random.uniform(-4, -3), len(padded))).astype("float32")


def train(random: np.random.Generator, clips: list[Clip], passes: int) -> tl.Model:
    """Return a model from sound to each frame's probabilities, which is trained on streams."""
    sound = tl.Input("sound", ("batch", "time"))
    ears = tl.Model(sound, tl.layers.LogMel(RATE, 256, HOP, BANDS)(sound) / 4 + 1.5)

    # The features never change, so they are worked out once.
    padded = [with_pause(random, clip) for clip, _ in clips]
    ends = np.cumsum([len(clip) // HOP for clip in padded])
    features = np.split(ears.predict(np.concatenate(padded)[None])[0], ends[:-1])
    labels = []
    for frames, (clip, digit) in zip(features, clips, strict=True):
        after = np.arange(len(frames)) - len(clip) // HOP
        is_open = (after < 0) & (after > -len(clip) // HOP // 2)  # It may answer early.
        labels.append(np.ma.array(np.where(after // ANSWER == 0, digit, NOTHING), mask=is_open))
    order = np.concatenate([random.permutation(len(clips)) for _ in range(passes)])
    phrases = np.array_split(order, len(order) // 4)  # Each starts from zero state.
    colours = np.stack([np.full(BANDS, 0.15), np.linspace(-0.1, 0.1, BANDS)])  # Gain and tilt.
    inputs = [
        np.concatenate([features[at] + random.normal(size=2) @ colours for at in each])
        for each in phrases
    ]
    targets = [np.ma.concatenate([labels[at] for at in each]) for each in phrases]
    streams = tl.sources.Streams(inputs, targets, streams=16, interval=50)

    x = tl.Input("x", ("batch", "time", BANDS))
    front = tl.layers.Dense(64, "relu")(x)
    network = tl.Model(x, tl.layers.Dense(NOTHING + 1)(tl.layers.GRU(96)(front)), threads=1)
    schedule = tl.schedules.Cosine(sum(-(-len(each) // 50) for each in targets) // 16 + 1)
    optimizer = tl.optimizers.AdamW(0.01, weight_decay=0.05)
    trainer = tl.Trainer(network, "cross_entropy", optimizer, schedule=schedule, clip_norm=1.0)
    trainer.fit(streams, max_epochs=1)
    return tl.Model(sound, tl.layers.Softmax()(network(ears(sound))))


def with_words(listener: tl.Model) -> tl.Model:
    """Return a model that names a digit once it has been likely for some frames."""
    sound = tl.Input("sound", ("batch", "time"))
    recent = tl.layers.AveragePool1d(5, 1, "causal")(listener(sound).swapaxes(1, 2))[:, :NOTHING]
    return tl.Model(sound, {"word": np.where(recent.max(1) > 0.6, recent.argmax(1), NOTHING)})


def listen_in_onnx(spotter: tl.Model, chunks: list[tl.Array]) -> tl.Array:
    """Return each frame's word from the exported file, which takes whole hops."""
    with tempfile.TemporaryDirectory() as folder:
        tl.save(spotter, Path(folder, "spotter.onnx"), state=True)
        session = onnxruntime.InferenceSession(Path(folder, "spotter.onnx"))
    state = {port.name: np.zeros((1, *port.shape[1:]), "f4") for port in session.get_inputs()[1:]}
    words = []
    for chunk in chunks:
        word, *following = session.run(None, {"sound": chunk, **state})
        state = dict(zip(state, following, strict=True))
        words.append(word[0])
    return np.concatenate(words)


def main() -> None:
    """Train, and print the accuracy on single clips and what is heard in a recording of them."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passes", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random, training, test = np.random.default_rng(arguments.seed), list[Clip](), list[Clip]()
    for path in sorted(arguments.folder.glob("*.wav")):
        digit, _, take = path.stem.split("_")
        (test if int(take) < 5 else training).append((wavfile.read(path)[1] / 2**15, int(digit)))

    began = time.process_time()
    listener = train(random, training, arguments.passes)
    print(f"Trained on {len(training)} clips in {time.process_time() - began:.1f} s of CPU time")

    test = [test[at] for at in random.permutation(len(test))]
    sounds, digits = [with_pause(random, clip) for clip, _ in test], [digit for _, digit in test]
    guesses = [shares[:, :NOTHING].sum(0).argmax() for shares in listener.predict(sounds)]

    recording, spotter = np.concatenate(sounds)[None], with_words(listener)
    chunks = np.split(recording, range(RATE // 10, recording.size, RATE // 10), axis=1)
    stream = spotter.stream()
    words = np.concatenate([stream.feed(chunk)[0] for chunk in chunks])
    said = np.flatnonzero((words != NOTHING) & (np.diff(words, prepend=NOTHING) != 0))
    during = np.searchsorted(np.cumsum([len(sound) // HOP for sound in sounds]), said, "right")
    found = len(set(during[words[said] == np.take(digits, during)]))
    print(
        f"In {recording.size / RATE:.0f} s it found {found} of {len(test)} words, with "
        f"{len(said) - found} false alarms: wrong, repeated or in a pause"
    )
    print(f"The ONNX file differs in {(listen_in_onnx(spotter, chunks) != words).sum()} frames")
    print(f"Accuracy on the test clips: {np.mean(np.equal(guesses, digits)):.1%}")


if __name__ == "__main__":
    main()
