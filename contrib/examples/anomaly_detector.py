"""Flag faults in a sensor whose normal behaviour drifts, with a model that keeps learning.

    python contrib/examples/anomaly_detector.py

It needs only the base install. The machine is made up: a hum whose pitch and shape change slowly,
with a few knocks. A reading is an anomaly if it is far from what the model had predicted.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import tapeloom as tl

SETTLING = 1500  # Readings before any alarm is raised.
THRESHOLD = 6  # In units of the recent errors' root mean square.


def record(random: np.random.Generator, count: int) -> tuple[tl.Array, tl.Array]:
    """Return readings of shape (count, 1, 1, 1), each a chunk of one step, and where knocks are."""
    wear = np.linspace(0, 1, count)
    phase = np.cumsum(0.3 + 0.2 * wear)
    readings = np.sin(phase) + 0.5 * wear * np.sin(3 * phase) + random.normal(0, 0.02, count)
    knocks = np.linspace(SETTLING, count, 12, dtype=int)[1:-1]
    readings[knocks] += random.choice([-0.5, 0.5], len(knocks))
    return readings.astype("float32").reshape(-1, 1, 1, 1), knocks


def watch(trainer: tl.Trainer, readings: tl.Array, *, learns: bool = True) -> list[bool]:
    """Return whether each reading after the first is an anomaly."""
    live, notes, alarms = trainer.stream(), trainer.model.metadata, []
    latest = readings[0]
    for reading in readings[1:]:
        expected = live.feed(latest)
        square = float((reading - expected).item()) ** 2
        is_settled = trainer.progress.steps >= SETTLING
        alarms.append(is_settled and square > THRESHOLD**2 * notes["variance"])
        # It learns nothing from an anomaly, and goes on from what it had expected.
        is_normal = not alarms[-1] or alarms[-2:] == [True, True]
        live.learn(reading, mask=None if is_normal and (learns or not is_settled) else [False])
        notes["variance"] += 0.01 * (square - notes["variance"]) * (not alarms[-1])
        latest = reading if is_normal else expected
    return alarms


def new_trainer() -> tl.Trainer:
    """Return a trainer of a model that predicts the next reading."""
    x = tl.Input("x", ("batch", "time", 1))
    recent = tl.layers.Conv1d(8, 24, padding="causal")(x.swapaxes(1, 2)).swapaxes(1, 2)
    model = tl.Model(x, tl.layers.Dense(1)(recent) + tl.layers.Dense(1)(tl.layers.GRU(8)(x)))
    model.metadata["variance"] = 1.0  # It is saved with the trainer too.
    return tl.Trainer(model, "mse", tl.optimizers.Adam(0.002))


def main() -> None:
    """Watch the machine across a restart, and compare a model that stops learning."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--readings", type=int, default=12_000)
    readings, knocks = record(np.random.default_rng(0), parser.parse_args().readings)
    half = len(readings) // 2

    frozen = watch(new_trainer(), readings, learns=False)
    alarms = watch(trainer := new_trainer(), readings[: half + 1])
    with tempfile.TemporaryDirectory() as folder:
        tl.save(trainer, Path(folder, "detector.tape"))
        alarms += watch(tl.load_trainer(Path(folder, "detector.tape")), readings[half:])

    for label, flags in (("Frozen after settling", frozen), ("Learning", alarms)):
        raised = set(np.flatnonzero(flags) + 1)
        found, others = len(raised & set(knocks)), len(raised - set(knocks))
        print(
            f"{label}: {others} false alarms, and of the knocks it found {found / len(knocks):.0%}"
        )


if __name__ == "__main__":
    main()
