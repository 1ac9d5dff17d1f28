"""The data, runs and observations that `make.py` recorded and the tests repeat.

The fixtures depend on every number here. Only released names are used, so this file is also a
program written against the releases. A case that is newer than a release has no record in it.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import describe, read_snapshot

# Commits dc8ee59 and f87e8e9 were both released as 0.1.0.
FIRST, SECOND = RELEASES = [Path(__file__).parent / name for name in ("version_0_1_0", "f87e8e9")]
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
DATED = {
    "day": np.datetime_as_string(np.datetime64("2023-11-01") + np.arange(180)).tolist(),
    "sales": (SERIES + 4 * (np.arange(180) % 7 == 3)).tolist(),
    "heat": numbers(180, seed=11).tolist(),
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


def recorded(release, section):
    """Return what a release gave."""
    record = json.loads((release / "recorded.json").read_text(encoding="utf-8"))
    return record.get(section, {})


def label(value):
    """Name a release or a case in a test's id."""
    return getattr(value, "name", value)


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
        tl.load(FIRST / "imported.tape", **PLACEMENT),
        (ROWS[:40], CLASSES[:40]),
        "cross_entropy",
        lr=0.01,
        metrics=["accuracy"],
        validation=(ROWS[40:], CLASSES[40:]),
        batch_size=8,
        checkpoints=folder,
        max_steps=steps,
    ).model


def maths_model():
    """Return a model with an output for each family of maths on tensors, over a free time axis."""
    x, gain = tl.Input("x", ("batch", "time", 2)), tl.Parameter((3,), 0.5, name="gain")
    h = tl.layers.Dense(3, "tanh")(x) * gain
    outputs = {
        "operators": (2 - h) ** 2 / (1 + abs(h)) + h % 0.3 - h // 0.3,
        "functions": np.logaddexp(np.sin(h), np.sqrt(np.exp(h))) + np.hypot(h, 1) * np.log1p(h * h),
        "choices": np.where((h > 0) & ~(h > 0.2), h.clip(0, 0.1), np.maximum(h, -0.1)),
        "indices": h[:, ::-2, [2, 0]] + h[:, -1, None, 1:],
        "statistics": h.std(1) + h.var(1) - h.max(1) + h.prod(1) + np.linalg.norm(h, axis=1),
        "running": np.diff(h.cumsum(1) - h.mean(1, keepdims=True), axis=1),
        "arranged": np.concatenate([np.roll(h, 1, 1), np.pad(h, ((0, 0), (1, 0), (0, 0)))], 1),
        "repeated": np.stack([np.tile(h, (1, 1, 2)), np.repeat(np.flip(h, 1), 2, -1)], -1),
        "products": np.tril(np.einsum("btf,bsf->bts", h, h)) @ (h @ numbers(3, 2, seed=9)),
        "picked": np.take_along_axis(h, h.argmax(-1, keepdims=True), -1),
    }
    return tl.Model(x, outputs, seed=3, **PLACEMENT)


def _sequence_run(model, loss, folder, steps):
    inputs = numbers(12, 6, 2, seed=10)
    trainer = tl.Trainer(model, loss, tl.optimizers.Adam(lr=0.03))
    trainer.fit((inputs, inputs.cumsum(1)), batch_size=4, max_steps=steps, checkpoints=folder)
    return trainer


def function_loss_run(folder, steps):
    x, spread = tl.Input("x", ("batch", "time", 2)), tl.Parameter((), 0.0, name="log_spread")
    h = tl.layers.GRU(4)(x)
    model = tl.Model(x, 2 * h[..., :2] - np.exp(-abs(h.mean(1)[:, None, ::2])), seed=2, **PLACEMENT)

    def laplace(prediction, target):
        return abs(prediction - target) * np.exp(-spread) + spread

    return _sequence_run(model, laplace, folder, steps)


def loop_run(folder, steps):
    return _sequence_run(tl.load(SECOND / "loop.tape", **PLACEMENT), "mse", folder, steps)


def causal_model():
    x = tl.Input("x", ("batch", "time", 2))
    front = tl.layers.Conv1d(3, 3, padding="causal", dilation=2)(x.swapaxes(1, 2))
    return tl.Model(x, tl.layers.GRU(2)(front.swapaxes(1, 2)), seed=4, **PLACEMENT)


def history_run(folder, steps):
    inputs, trainer = numbers(121, 2, seed=4), tl.Trainer(causal_model(), "mse")
    streams = tl.sources.Streams(inputs, np.roll(inputs, 3, 0), streams=3, interval=4)
    trainer.fit(streams, max_steps=steps, checkpoints=folder)
    return trainer


def dated_forecast_run(folder, steps):
    forecaster = tl.tasks.Forecaster(2, window=7, units=3, target="sales", **PLACEMENT)
    earlier = {name: column[:150] for name, column in DATED.items()}
    forecaster.fit(earlier, checkpoints=folder, max_steps=steps)
    return forecaster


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
    "function_loss": Run(function_loss_run, 4, 11),
    "loop": Run(loop_run, 4, 11),
    "history": Run(history_run, 4, 13),
    "dated_forecast": Run(dated_forecast_run, 20, 45),
}


def open_run(name, folder):
    """Return what a user loads from a run's folder."""
    table, forecaster = tl.tasks.TableModel, tl.tasks.Forecaster
    tasks = {"text": tl.tasks.TextModel, "forecast": forecaster, "dated_forecast": forecaster}
    tasks |= {"classification": table, "regression": table}
    return tasks.get(name, tl).load(folder, **PLACEMENT)


def predictions(subject, name=""):
    """Return what a model or a task's model, from the run of that name, makes of the data above."""
    if isinstance(subject, tl.Trainer):
        subject = subject.model
    if isinstance(subject, tl.Model):
        return plain(
            subject.predict(ROWS[:5] if len(subject.graph.inputs[0].shape) == 2 else SEQUENCES)
        )
    if isinstance(subject, tl.tasks.TextModel):
        return plain({"score": subject.score(TEXT[:80]), "symbols": list(subject.symbols)})
    if isinstance(subject, tl.tasks.TableModel):
        result = subject.predict({name: column[:5] for name, column in TABLE.items()})
        return plain({"values": result.values, "probabilities": result.probabilities})
    columns = subject.predict(DATED if name == "dated_forecast" else SERIES).columns()
    return plain(
        columns | {"time": list(map(str, columns["time"]))} if "time" in columns else columns
    )


def stored(folder):
    """Return the state in a run's latest checkpoint, under the names that it is stored by."""
    snapshot = read_snapshot(folder)
    state = {key: snapshot[key] for key in ("parameters", "kept", "carried", "accumulated")}
    return plain(state | {"progress": snapshot["trainer"]["progress"]})


def resume(name, folder):
    run = RUNS[name]
    predicted = predictions(run.train(folder, run.resumed), name)
    return {"predictions": predicted, "stored": stored(folder)}


def retrain(release):
    forecaster = tl.tasks.Forecaster.load(release / "forecaster.tape", **PLACEMENT)
    before = predictions(forecaster)
    outcome = forecaster.retrain(SERIES, max_steps=20)
    errors = {"replaced": outcome.replaced, "old": outcome.old.mae, "new": outcome.new.mae}
    return plain({"before": before, "after": predictions(forecaster), **errors})


def continue_stream(stream):
    return plain(stream.feed(SEQUENCES[:, 3:]))


def continue_trainer(trainer):
    """Take steps, which need the loss, the optimizer's state and the counters."""
    losses = [trainer.step(SEQUENCES, SEQUENCES.cumsum(1)) for _ in range(3)]
    return plain(
        [losses, {k: v.tolist() for k, v in trainer.parameters.items()}, trainer.progress.steps]
    )


def _at_two_lengths(model):
    return plain([model.predict(SEQUENCES), model.predict(SEQUENCES[:1, :3])])


# How to load each `.tape` file and what to observe of it, by its name.
FILES = {
    "stream": (tl.load_stream, continue_stream),
    "imported": (tl.load, predictions),
    "history_stream": (tl.load_stream, continue_stream),
    "maths": (tl.load, _at_two_lengths),
    "loop": (tl.load, _at_two_lengths),
    "function_loss": (tl.load_trainer, continue_trainer),
}


def observe_file(release, name):
    load, observe = FILES[name]
    return observe(load(release / f"{name}.tape", **PLACEMENT))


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
    "sequence_models": _each(_at_two_lengths),
    "trainers": _each(continue_trainer),
    "stream": continue_stream,
    "text_model": predictions,
    "forecasters": lambda named: {name: predictions(named[name], name) for name in named},
    "table_models": _each(predictions),
    "classifier": _estimator,
    "regressor": _estimator,
    "components": _each(describe),
    "callbacks": _each(lambda callback: [callback, callback.state()]),
    "source": lambda source: [source.identity(), next(source.batches(0, np.random.default_rng(0)))],
    "records": _each(plain),
    "displays": _each(lambda thing: [type(thing).__name__, str(thing).split()]),
}
