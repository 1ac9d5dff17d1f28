"""The data, runs and observations that `make.py` recorded and the tests repeat.

The fixtures depend on every number here. Only released names are used, so this file is also a
program written against release 0.1.0.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import describe, read_snapshot

FOLDER = Path(__file__).parent
PLACEMENT = {"backend": "numpy", "threads": 1}


def numbers(*shape, seed=0):
    """Return multiples of 1/64 in [-1, 1), which have the same bytes on every machine."""
    return (np.random.RandomState(seed).randint(-64, 64, shape) / 64).astype("float32")


TEXT = "the loom weaves a tape, and the tape holds a tale. a tale is told to the loom.\n" * 9
ROWS = numbers(60, 3)
AMOUNTS = 2 * ROWS[:, 0] - ROWS[:, 1] + numbers(60, seed=1)
CLASSES = (AMOUNTS > 0).astype("int64")
SEQUENCES = numbers(2, 6, 2, seed=2)
SERIES = np.tile([0.0, 2, 5, 3, 1, -2], 30) + numbers(180, seed=3)
TABLE = {
    "width": ROWS[:, 0].tolist(),
    "height": ROWS[:, 1].tolist(),
    "colour": ["red" if value > 0 else "blue" for value in ROWS[:, 2]],
}
TABLE_SETTINGS = {"units": 4, "layers": 1, "bins": 2, "batch_size": 16, "hold_out": 4, "rate": 0.03}


def plain(value):
    """Return a value as JSON data. An attrs instance gives its public fields."""
    if isinstance(value, tl.Model):
        value = value.parameters
    if attrs.has(type(value)):
        names = [field.name for field in attrs.fields(type(value))]
        value = {name: getattr(value, name) for name in names if not name.startswith("_")}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return float(f"{value:.8g}") if isinstance(value, float) else value


def recorded(section):
    """Return what the release gave."""
    return json.loads((FOLDER / "recorded.json").read_text(encoding="utf-8"))[section]


def assert_as_recorded(found, expected, where="result"):
    """Compare floats up to another processor's rounding, and all else exactly.

    A mapping may have gained keys since the release.
    """
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert key in found, f"{where} has lost {key!r}"
            assert_as_recorded(found[key], item, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), f"{where} has another length"
        for index, item in enumerate(expected):
            assert_as_recorded(found[index], item, f"{where}[{index}]")
    elif isinstance(expected, float) and np.isfinite(expected):
        assert abs(found - expected) <= 2e-5 * (1 + abs(expected)), (where, found, expected)
    else:
        assert found == expected or repr(found) == repr(expected), (where, found, expected)


# Each run trains in `folder` up to a total of `steps`, and returns its result.


def recurrent_model(seed=5):
    x = tl.Input("x", ("batch", "time", 2))
    hidden = tl.layers.GRU(2)(tl.layers.LSTM(3)(x))
    output = tl.layers.Dense(1)(tl.layers.Dropout(0.1)(hidden))
    return tl.Model(x, output, seed=seed, **PLACEMENT)


def library_run(folder, steps):
    inputs, noise = numbers(121, 2, seed=4), numbers(24, 2, seed=5)
    trainer = tl.Trainer(
        recurrent_model(),
        "mse",
        tl.optimizers.AdamW(lr=0.03),
        plan=tl.Plan(freeze="gru*.bias*", groups={"dense*": {"lr": 0.01}}),
        schedule=tl.schedules.ReduceOnPlateau(patience=1),
        metrics=["mae", "rmse"],
        clip_norm=1.0,
        accumulate=2,
    )
    trainer.fit(
        tl.sources.Streams(inputs, inputs[:, :1] - 1, streams=3, interval=4, shuffle=True),
        # Training moves away from these targets, so some patience is spent at the stop.
        validation=(noise.reshape(4, 6, 2), noise[:, :1].reshape(4, 6, 1) + 3),
        validate_every=4,
        max_steps=steps,
        callbacks=[
            tl.callbacks.EarlyStopping(patience=7),
            tl.callbacks.WeightAveraging(decay=0.95),
            tl.callbacks.Checkpoints(folder, keep=1),
        ],
    )
    return trainer.best_model()


def text_run(folder, steps):
    recipe = tl.tasks.TextRecipe(
        units=4, width=3, streams=4, interval=8, warm_up=5, averaging=0.5, validate_every=20
    )
    options = {"run": folder, "max_steps": steps, "save_every": 1000}
    # Rare characters score worse as training goes on, so the best score lies before the stop.
    return tl.tasks.TextModel.train(
        TEXT, validation="wvin" * 5, recipe=recipe, **options, **PLACEMENT
    )


def _table_run(targets, folder, steps):
    recipe = tl.tasks.TableRecipe(**TABLE_SETTINGS, activation="tanh", averaging=0.5)
    options = {"run": folder, "max_steps": steps, "save_every": 1000}
    return tl.tasks.TableModel.train(
        TABLE | {"target": targets}, "target", recipe=recipe, **options, **PLACEMENT
    )


def classification_run(folder, steps):
    return _table_run([("low", "high")[label] for label in CLASSES], folder, steps)


def regression_run(folder, steps):
    return _table_run(AMOUNTS.tolist(), folder, steps)


def forecast_run(folder, steps):
    forecaster = tl.tasks.Forecaster(2, window=6, units=3, quantiles=(0.1, 0.9), **PLACEMENT)
    forecaster.fit(SERIES[:150], checkpoints=folder, max_steps=steps)
    return forecaster


def finetune_run(folder, steps):
    return tl.tasks.finetune(
        tl.load(FOLDER / "imported.tape", **PLACEMENT),
        (ROWS[:40], CLASSES[:40]),
        "cross_entropy",
        lr=0.01,
        metrics=["accuracy"],
        validation=(ROWS[40:], CLASSES[40:]),
        batch_size=8,
        checkpoints=folder,
        max_steps=steps,
    ).model


@attrs.frozen
class Run:
    """How to train, the step at which the fixture stopped, and the step to resume it to."""

    train: object
    stopped: int
    resumed: int


RUNS = {
    "library": Run(library_run, 15, 60),
    "text": Run(text_run, 45, 70),
    "classification": Run(classification_run, 58, 85),
    "regression": Run(regression_run, 58, 85),
    "forecast": Run(forecast_run, 57, 110),
    "finetune": Run(finetune_run, 7, 18),
}


def open_run(name, folder):
    """Return what a user loads from a run's folder."""
    table = tl.tasks.TableModel
    tasks = {"text": tl.tasks.TextModel, "forecast": tl.tasks.Forecaster}
    tasks |= {"classification": table, "regression": table}
    return tasks.get(name, tl).load(folder, **PLACEMENT)


def predictions(subject):
    """Return what a model or a task's model makes of the data above."""
    if isinstance(subject, tl.Model):
        return plain(
            subject.predict(ROWS[:5] if len(subject.graph.inputs[0].shape) == 2 else SEQUENCES)
        )
    if isinstance(subject, tl.tasks.TextModel):
        return plain({"score": subject.score(TEXT[:80]), "symbols": list(subject.symbols)})
    if isinstance(subject, tl.tasks.TableModel):
        result = subject.predict({name: column[:5] for name, column in TABLE.items()})
        return plain({"values": result.values, "probabilities": result.probabilities})
    return plain(subject.predict(SERIES).columns())


def stored(folder):
    """Return the state in a run's latest checkpoint, under the names that it is stored by."""
    snapshot = read_snapshot(folder)
    state = {key: snapshot[key] for key in ("parameters", "kept", "carried", "accumulated")}
    return plain(state | {"progress": snapshot["trainer"]["progress"]})


def resume(name, folder):
    run = RUNS[name]
    return {"predictions": predictions(run.train(folder, run.resumed)), "stored": stored(folder)}


def retrain():
    forecaster = tl.tasks.Forecaster.load(FOLDER / "forecaster.tape", **PLACEMENT)
    before = predictions(forecaster)
    outcome = forecaster.retrain(SERIES, max_steps=20)
    errors = {"replaced": outcome.replaced, "old": outcome.old.mae, "new": outcome.new.mae}
    return plain({"before": before, "after": predictions(forecaster), **errors})


def continue_stream():
    return plain(tl.load_stream(FOLDER / "stream.tape", **PLACEMENT).feed(SEQUENCES[:, 3:]))


def first_weights():
    """Return the default node names of a model, and the weights that they and a seed give."""
    layers = tl.layers
    x = value = tl.Input("x", ("batch", 4), "int64")
    for layer in (
        *(layers.Embedding(3, 2), layers.RNN(2), layers.LSTM(2), layers.GRU(2), layers.LayerNorm()),
        *(layers.Conv1d(2, 1), layers.BatchNorm(), layers.MaxPool1d(2), layers.PReLU()),
        *(layers.ConvTranspose1d(2, 2), layers.Flatten(), layers.Dense(2), layers.Dense(2)),
    ):
        value = layer(value)
    model = tl.Model(x, value, seed=7, **PLACEMENT)
    return plain({"nodes": [node.name for node in model.graph.nodes], "weights": model})


def metric_labels():
    names = ["Accuracy", "BinaryAccuracy", "MAE", "MSE", "Perplexity", "RMSE", "TopKAccuracy"]
    return {name: getattr(tl.metrics, name)().label for name in names}


def _estimator(estimator):
    """Predict, train further and predict again, which needs the pickled optimizer state."""
    classifies = hasattr(estimator, "predict_proba")
    predict = estimator.predict_proba if classifies else estimator.predict
    before = predict(ROWS[:5])
    estimator.partial_fit(ROWS, CLASSES if classifies else AMOUNTS)
    return [before, predict(ROWS[:5])]


def _each(observe):
    return lambda things: {name: observe(thing) for name, thing in things.items()}


# What to observe of each pickle, by its file's name.
PICKLES = {
    "model": predictions,
    "imported_model": predictions,
    "layer_models": _each(lambda pair: pair[0].predict(pair[1])),
    "text_model": predictions,
    "table_models": _each(predictions),
    "classifier": _estimator,
    "regressor": _estimator,
    "components": _each(describe),
    "callbacks": _each(lambda callback: [callback, callback.state()]),
    "source": lambda source: [source.identity(), next(source.batches(0, np.random.default_rng(0)))],
    "records": _each(plain),
    "displays": _each(lambda thing: [type(thing).__name__, str(thing).split()]),
}
