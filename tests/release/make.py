"""Write the fixtures of the last of `cases.RELEASES`. Run it with that release's Python.

Never make a folder again: its fixtures are of use only because its release wrote them.
"""

import contextlib
import copy
import itertools
import json
import pickle
import shutil
import tempfile
from pathlib import Path

import cases
import numpy as np
import onnx
from cases import PLACEMENT, numbers

import tapeloom as tl
from tapeloom.extend import registry


def built_ins(kind):
    return {entry.name: entry.load() for entry in registry.entries(kind, third_party=False)}


def instances(kind):
    """Yield each built-in of a kind, with the first of some small arguments that it accepts."""
    for name, cls in built_ins(kind).items():
        for arguments in ((), (4,), (0.5,), (2, 2), ("tanh",), (np.ones(2),)):
            with contextlib.suppress(TypeError, tl.UsageError):
                yield name, cls(*arguments)
                break


def layer_model(layer, shapes):
    """Return a model of one layer, and inputs for it. `shapes` are as in `tl.testing.Example`."""
    arguments, sources, inputs = [], [], {}
    for index, given in enumerate(shapes or [(2,)]):
        if isinstance(given, np.ndarray):
            arguments.append(tl.layers.Constant(given)())
            continue
        axes, dtype = getattr(given, "shape", given), getattr(given, "dtype", None)
        shape = [{"batch": 1, "time": 4}.get(axis, axis) for axis in axes]
        share = (numbers(*shape, seed=index) + 1) / 2
        low, high = getattr(given, "low", 0.25), getattr(given, "high", 2)
        values = low + share * (high - low)
        inputs[f"x{index}"] = np.floor(values).astype(dtype) if dtype else values
        sources.append(tl.Input(f"x{index}", axes, dtype))
        arguments.append(sources[-1])
    if not sources:
        inputs["x"], sources = numbers(1), [tl.Input("x", (1,))]
    output = layer(*arguments) if shapes else tl.layers.Add()(layer(), arguments[0])
    model = tl.Model(sources, output, **PLACEMENT)
    model.predict(inputs)
    return model, inputs


def layer_models():
    """Return a model for every built-in layer, activation and initializer."""
    models, rows, flags = {}, ("batch", 3), tl.testing.Values(("batch", 3), 0, 2, "bool")
    for example in registry.find("examples", "layers")():
        name = type(example.component).__name__
        if name not in models:
            models[name] = layer_model(example.component, example.inputs)
    guesses = [[rows], [rows, rows], [flags, flags], [("batch", 4, 4)], [("batch", 1, 4, 4)]]
    for (name, layer), shapes in itertools.product(instances("layers"), guesses):
        if name not in models:
            with contextlib.suppress(TypeError, tl.UsageError):
                models[name] = layer_model(layer, shapes)
    assert models.keys() >= built_ins("layers").keys(), built_ins("layers").keys() - models.keys()
    for name, activation in instances("activations"):
        models[f"activation {name}"] = layer_model(tl.layers.Dense(2, activation), [rows])
    for name, initializer in instances("initializers"):
        models[f"initializer {name}"] = layer_model(
            tl.layers.Dense(2, initializer=initializer), [rows]
        )
    return models


DENSE = """tiny (float[batch, 3] x) => (float[batch, 2] y) {
    hidden = Gemm<transB = 1>(x, w1, b1)
    squashed = Tanh(hidden)
    y = MatMul(squashed, w2)
}"""
LOOPS = """loops (float[batch, time, 2] x) => (float[batch, time, 2] y) {
    axes = Constant<value = int64[1] {1}>()
    start = ReduceSum<keepdims = 0>(x, axes)
    last, states = Scan<
        num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        body = step (float[batch, 2] h, float[batch, 2] now)
            => (float[batch, 2] next, float[batch, 2] out) {
            mixed = MatMul(h, w1)
            total = Add(mixed, now)
            next = Tanh(total)
            out = Identity(next)
        }
    >(start, x)
    trips = Constant<value = int64 {3}>()
    going = Constant<value = bool {1}>()
    y = Loop<
        body = trip (int64 count, bool on, float[batch, time, 2] z)
            => (bool still, float[batch, time, 2] refined) {
            still = Identity(on)
            change = MatMul(z, w2)
            refined = Add(z, change)
        }
    >(trips, going, states)
}"""


def write_onnx(path, text, **shapes):
    weights = {name: numbers(*shapes[name], seed=seed) for seed, name in enumerate(shapes, 6)}
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def things_to_pickle(results, stream):
    text, forecaster, table = results["text"], results["forecast"], results["classification"]
    settings = cases.TABLE_SETTINGS | {"activation": "tanh", "rounds": 2} | PLACEMENT
    components = {}
    for kind in ("optimizers", "losses", "metrics", "schedules"):
        made = dict(instances(kind))
        assert made.keys() == built_ins(kind).keys()
        components |= {f"{kind} {name}": thing for name, thing in made.items()}
    stopping, averaging = tl.callbacks.EarlyStopping(3), tl.callbacks.WeightAveraging(0.9)
    trainer = tl.Trainer(tl.load("imported.tape", **PLACEMENT), "cross_entropy")
    data = (cases.ROWS, cases.CLASSES)
    trainer.fit(data, validation=data, max_epochs=2, callbacks=[stopping, averaging])
    errors = [tl.TapeloomError, tl.UsageError, tl.FileError, tl.PluginError, tl.NonFiniteError]
    errors += [tl.TapeloomWarning, tl.testing.ConformanceError]
    return {
        "model": results["library"],
        "imported_model": tl.load("original.onnx", **PLACEMENT),
        "layer_models": layer_models(),
        "sequence_models": {
            "maths": cases.maths_model(),
            "loop": tl.load("loop.onnx", **PLACEMENT),
        },
        "trainers": {name: results[name] for name in ("function_loss", "loop", "history")},
        "stream": stream,
        "text_model": text,
        "forecasters": {name: results[name] for name in ("forecast", "dated_forecast")},
        "table_models": {name: results[name] for name in ("classification", "regression")},
        "classifier": tl.tasks.TapeloomClassifier(**settings).fit(cases.ROWS, cases.CLASSES),
        "regressor": tl.tasks.TapeloomRegressor(**settings).fit(cases.ROWS, cases.AMOUNTS),
        "components": components,
        "callbacks": {"stopping": stopping, "averaging": averaging},
        "source": tl.sources.Streams(cases.ROWS, cases.AMOUNTS, streams=2, interval=3),
        "records": {
            "series": tl.tasks.Series(cases.SERIES[:8], name="sales"),
            "text_recipe": tl.tasks.TextRecipe(units=8),
            "table_recipe": tl.tasks.TableRecipe(units=8),
            "reading": tl.tasks.ReadingOptions(separator=";", decimal=",", missing=("?",)),
            "history": trainer.progress.history,
            "progress": trainer.progress,
            "plan": tl.Plan(freeze="w1", groups={"w2": {"lr": 0.1}}),
            "batch": tl.Batch(cases.ROWS[:2], cases.CLASSES[:2]),
            "text_score": text.score(cases.TEXT[:40]),
            "table_prediction": table.predict({k: v[:2] for k, v in cases.TABLE.items()}),
            "evaluation": forecaster.evaluation,
            "forecast": forecaster.predict(cases.SERIES),
            "backtest": forecaster.backtest(cases.SERIES, 176),
            "retraining": copy.deepcopy(forecaster).retrain(cases.SERIES, max_steps=2),
        },
        "displays": {
            "summary": trainer.model.summary(),
            "weight_report": tl.load_weights(trainer.model, "imported.tape"),
            **{error.__name__: error("A message.") for error in errors},
        },
    }


def main():
    write_onnx("original.onnx", DENSE, w1=(4, 3), b1=(4,), w2=(4, 2))
    write_onnx("loop.onnx", LOOPS, w1=(2, 2), w2=(2, 2))
    tl.save(tl.load("original.onnx", **PLACEMENT), "imported.tape")
    tl.save(tl.load("loop.onnx", **PLACEMENT), "loop.tape")
    tl.save(cases.maths_model(), "maths.tape")
    for name, make in {
        "stream": cases.recurrent_model,
        "history_stream": cases.causal_model,
    }.items():
        stream = make().stream()
        stream.feed(cases.SEQUENCES[:, :3])
        tl.save(stream, f"{name}.tape")

    results, stopped, resumed = {}, {}, {}
    for name, run in cases.RUNS.items():
        folder = Path("runs", name)
        results[name] = run.train(folder, run.stopped)
        stopped[name] = cases.predictions(cases.open_run(name, folder), name)
        with tempfile.TemporaryDirectory() as scratch:
            resumed[name] = cases.resume(name, shutil.copytree(folder, Path(scratch, name)))
    results["forecast"].save("forecaster.tape")
    tl.save(results["function_loss"], "function_loss.tape")

    Path("pickles").mkdir()
    pickles = {}
    for name, thing in things_to_pickle(results, stream).items():
        content = pickle.dumps(thing, protocol=4)
        Path("pickles", f"{name}.pickle").write_bytes(content)
        pickles[name] = cases.plain(cases.PICKLES[name](pickle.loads(content)))

    record = {
        "stopped": stopped,
        "resumed": resumed,
        "retrain": cases.retrain(Path()),
        **{name: cases.observe_file(Path(), name) for name in cases.FILES},
        "pickles": pickles,
        "first_weights": cases.first_weights(),
        "metric_labels": cases.metric_labels(),
        "plugins": [plugin.name for plugin in registry.plugins(third_party=False)],
        "serializers": list(built_ins("serializers")),
    }
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
    Path("recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    cases.RELEASES[-1].mkdir()
    with contextlib.chdir(cases.RELEASES[-1]):
        main()
