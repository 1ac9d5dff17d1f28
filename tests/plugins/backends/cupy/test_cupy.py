"""Tests that take `cupy` run on the strict stand-in, and again on a GPU if there is one."""

import copy
import inspect
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from release import cases

import tapeloom as tl
from support import chain, forward_only, normal, strict_cupy
from support.front_ends import gradient, traced, wired
from support.training import CELLS, SEQUENCE, assert_close, mlp, regression
from tapeloom.extend import registry
from tapeloom_plugins.backends.cupy import replay
from tapeloom_plugins.layers.shapes.indexing import Gather, ScatterND
from tapeloom_plugins.tools.conformance.guessing import guess
from tapeloom_plugins.tools.conformance.rig import Rig, run

TOLERANCES = {"float32": 1e-4, "float64": 1e-9}


def built_in(kind):
    return [entry.load() for entry in registry.entries(kind, third_party=False)]


def examples(cls):
    stated = [example for supply in built_in("examples") for example in supply()]
    return [example for example in stated if type(example.component) is cls] or guess(cls)


def each(items, test):
    """Run all the cases, so that one failure does not hide the rest."""
    failures = []
    for case in items:
        try:
            test(case)
        except Exception as error:
            error.add_note(f"The case: {case}")
            failures.append(error)
    assert items
    if failures:
        raise ExceptionGroup("Some cases failed", failures)


def assert_rig_agrees(rig):
    # A GPU has a generator of its own, so only the stand-in can repeat NumPy's noise.
    repeats = not rig.layer.stochastic or sys.modules["cupy"].ndarray is strict_cupy.ndarray
    for dtype, tolerance in TOLERANCES.items():
        for batch, training in ((3, True), (1, False)):
            expected, found = (
                run(rig.model(dtype=dtype, backend=name), rig.arrays(batch), training=training)
                for name in ("numpy", "cupy")
            )
            assert all(type(array) is np.ndarray for array in found.values())
            if repeats or not (training or isinstance(rig.layer, tl.layers.Noise)):
                assert_close(found, expected, tolerance)


def each_built_in(*kinds):
    """A test for each class, so that processes can share the compiling of CuPy's kernels."""
    classes = [cls for kind in kinds for cls in built_in(kind) if examples(cls)]
    return pytest.mark.parametrize("cls", classes, ids=lambda cls: cls.__name__)


@each_built_in("layers", "losses")
def test_everything_registered_agrees_with_numpy(cls, cupy):
    each([Rig(example.component, example.inputs) for example in examples(cls)], assert_rig_agrees)


@each_built_in("activations")
def test_every_activation_agrees_with_numpy(cls, cupy):
    functions = [example.component for example in examples(cls)]
    layers = [tl.layers.Activation(f) for f in functions] + [tl.layers.RNN(4, f) for f in functions]
    each([Rig(layer, (SEQUENCE,)) for layer in layers], assert_rig_agrees)


def test_forward_only_code_agrees_with_numpy(cupy):
    layers = [forward_only.Gated(3), forward_only.Swish(), forward_only.Attending()]
    layers += [forward_only.Noisy(), tl.layers.Dense(3, forward_only.Softplus())]
    layers += [cell(4) for cell in forward_only.CELLS]
    each([Rig(layer, (SEQUENCE,)) for layer in layers], assert_rig_agrees)
    assert_training_agrees(mlp, regression(), forward_only.LogCosh())
    data = tokens(20, 5), tokens(20, 5, seed=1)
    assert_training_agrees(classifier, data, forward_only.Focal(), optimizer="sgd")


@pytest.mark.parametrize("dtype", ["float32", "int64", "int8"])
@pytest.mark.parametrize("reduction", ["add", "multiply", "max", "min"])
def test_scattering_combines_repeated_positions_as_numpy_does(cupy, reduction, dtype):
    random = np.random.default_rng(0)
    arrays = {
        "x": random.integers(1, 4, (2, 3, 2)).astype(dtype),
        "places": random.integers(-2, 2, (11, 2)).astype("int8"),
        "updates": random.choice([-2, -1, 1, 2, 3], (11, 2)).astype(dtype),
    }
    inputs = [tl.Input(name, array.shape, array.dtype.name) for name, array in arrays.items()]
    output = ScatterND(reduction)(*inputs)
    found, expected = (tl.Model(inputs, output, backend=name) for name in ("cupy", "numpy"))
    np.testing.assert_array_equal(found.predict(arrays), expected.predict(arrays))


def test_gathering_with_narrow_negative_indices_has_the_right_gradient(cupy):
    x, places = tl.Input("x", ("batch", 200)), tl.Input("places", (3,), "int8")
    tape = tl.Model([x, places], Gather(1)(x, places), backend="cupy").tape()
    tape.forward({"x": normal(1, 200), "places": np.array([-1, 5, -1], "int8")})
    expected = np.bincount([199, 5, 199])[None]
    np.testing.assert_array_equal(tape.backward(np.ones((1, 3))).inputs["x"], expected)


def assert_training_agrees(make_model, data, loss="mse", *, callbacks=list, steps=8, **settings):
    trainers = [
        tl.Trainer(make_model(backend=name, dtype="float64"), loss, **settings)
        for name in ("numpy", "cupy")
    ]
    for trainer in trainers:
        trainer.fit(data, batch_size=8, max_steps=steps, validation=data, callbacks=callbacks())
    expected, found = trainers
    assert_close(found.model.parameters.on_host(), expected.model.parameters, 1e-9)
    assert_close(found.best_model().parameters.on_host(), expected.best_model().parameters, 1e-9)
    assert expected.progress.history
    for records in zip(found.progress.history, expected.progress.history, strict=True):
        assert_close(*records, 1e-9)


def test_every_optimizer_agrees_with_numpy(cupy):
    def test(optimizer):
        assert_training_agrees(mlp, regression(), optimizer=optimizer, clip_norm=0.5, steps=65)

    found = [example.component for cls in built_in("optimizers") for example in examples(cls)]
    each([*found, tl.optimizers.SGD(0.01, 0.9, 0.1), tl.optimizers.Adam(weight_decay=0.1)], test)


def classifier(**options):
    layers = tl.layers.Embedding(7, 3), tl.layers.LSTM(4), tl.layers.BatchNorm(axis=-1)
    return chain(("batch", "time"), *layers, tl.layers.Dense(7), input_dtype="int64", **options)


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(7, size=shape)


def test_masks_weights_metrics_and_kept_weights_agree_with_numpy(cupy):
    data = tl.Batch(tokens(20, 5), tokens(20, 5, seed=1), normal(20) ** 2, normal(20, 5) < 1)
    assert_training_agrees(
        classifier,
        data,
        tl.losses.CrossEntropy(class_weights=(1, 2, 3, 4, 3, 2, 1)),
        optimizer="sgd",
        metrics=["accuracy", "top_k_accuracy", "perplexity"],
        accumulate=2,
        plan=tl.Plan(freeze="l0", groups={"l3": {"lr": 0.1}}),
        callbacks=lambda: [tl.callbacks.EarlyStopping(), tl.callbacks.WeightAveraging()],
    )
    assert_training_agrees(mlp, regression(), metrics=["mae", "mse", "rmse", "binary_accuracy"])


@pytest.mark.parametrize("cell", CELLS)
def test_truncated_bptt_and_streaming_agree_with_numpy(cell, cupy):
    def model(**options):
        body = CELLS[cell](4, vanishing_threshold=1e-12)
        return chain(SEQUENCE, body, tl.layers.Dense(2), **options)

    inputs = [normal(length, 3, seed=length) for length in (9, 4, 12, 6)]
    data = tl.sources.Streams(inputs, [x[:, :2] for x in inputs], streams=2, interval=3, depth=5)
    assert_training_agrees(model, data)

    streams = [model(backend=name).stream() for name in ("numpy", "cupy")]
    for stream in streams:
        stream.feed(normal(2, 4, 3))
        stream.reset([1])
    assert_close(*(stream.step(normal(2, 3)) for stream in streams), 1e-5)
    assert_close(*(stream.state for stream in streams), 1e-5)


def test_ragged_two_way_layers_and_tied_weights_agree_with_numpy(cupy):
    def model(**options):
        x, lengths = tl.Input("x", SEQUENCE), tl.Input("lengths", ("batch",), "int64")
        hidden = tl.layers.GRU(2, bidirectional=True)(x, lengths=lengths)
        shared = tl.Parameter((3, 4), "normal", name="shared")
        code = tl.layers.Dense(3, "tanh")(hidden, parameters={"weight": shared})
        output = tl.layers.Dense(4)(code, parameters={"weight": shared.share(transposed=True)})
        return tl.Model([x, lengths], output, **options)

    inputs = {"x": normal(10, 5, 3), "lengths": np.arange(10) % 6}
    assert_training_agrees(model, (inputs, normal(10, 5, 4)))


@pytest.mark.parametrize("cell", [*CELLS.values(), *forward_only.CELLS], ids=lambda c: c.__name__)
def test_a_replayed_sweep_gives_the_bits_of_a_launched_one(cell, cupy, monkeypatch):
    x, lengths = tl.Input("x", SEQUENCE), tl.Input("lengths", ("batch",), "int64")
    resets = tl.Input("resets", ("batch", "time"), "bool")
    hidden = cell(4, bidirectional=True)(tl.layers.Dense(3)(x), lengths=lengths, resets=resets)
    model = tl.Model([x, lengths, resets], hidden, backend="cupy")
    record, recorded = replay.Recorder.record, []

    def spy(self, work):
        recorded.append((made := record(self, work)) is not work)
        return made

    def batch(seed):
        flags, counts = normal(3, 9, seed=seed) > 1, (np.arange(3) + 4 * seed) % 10
        return {"x": normal(3, 9, 3, seed=seed), "lengths": counts, "resets": flags}

    monkeypatch.setattr(replay.Recorder, "record", spy)
    trainer, targets = tl.Trainer(model, "mse"), normal(3, 9, 8)
    for seed in range(5):
        launched = tl.Trainer(model, "mse").gradients(batch(seed), targets)
        loss, gradients = trainer.gradients(batch(seed), targets)
        assert loss == launched[0]
        assert_close(gradients, launched[1], 0)
        trainer.apply_gradients(gradients)
    assert recorded == [True, True]
    with pytest.raises(tl.UsageError, match="lengths from 0 to 9, but got 10"):
        trainer.step(batch(0) | {"lengths": np.array([1, 10, 2])}, targets)


def test_only_a_few_shapes_hold_graphs(strict):
    model, replayed = classifier(backend="cupy"), 0
    model.predict(tokens(2, 30))  # So that the arena, and with it the bindings, can stay.
    for length in range(1, 25):
        before = strict_cupy.Graph.launches
        for _ in range(3):
            model.predict(tokens(2, length))
        replayed += strict_cupy.Graph.launches > before
    assert replayed == replay._MOST_SHAPES


def test_threads_record_and_replay_side_by_side(cupy):
    model = classifier(backend="cupy")
    reference, batches = model.clone(backend="numpy"), [tokens(2, 9, seed=n) for n in range(24)]
    with ThreadPoolExecutor(4) as threads:
        for found, batch in zip(threads.map(model.predict, batches), batches, strict=True):
            assert_close(found, reference.predict(batch), 1e-5)


def test_work_that_reads_a_result_is_left_as_it_is_and_not_done(cupy):
    total = cupy.zeros(2)

    def work():
        cupy.add(total, 1, out=total)
        return float(total[0])

    assert replay.Recorder(cupy).record(work) is work
    assert work() == 1


@pytest.mark.parametrize("name", cases.FILES)
def test_a_released_file_carries_on_there(name, cupy, monkeypatch):
    monkeypatch.setitem(cases.PLACEMENT, "backend", "cupy")
    with warnings.catch_warnings(action="ignore", category=tl.TapeloomWarning):  # Of the move.
        found = cases.observe_file(cases.SECOND, name)
    cases.assert_as_recorded(found, cases.recorded(cases.SECOND, name))


@pytest.mark.parametrize("name", cases.RUNS)
def test_each_task_trains_and_predicts_as_on_numpy(name, cupy, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setitem(cases.PLACEMENT, "backend", "cupy")
        trained = cases.RUNS[name].train(tmp_path / "cupy", 10)
        reopened = cases.open_run(name, tmp_path / "cupy")
    others = [copy.deepcopy(trained), reopened, cases.open_run(name, tmp_path / "cupy")]
    if name not in ("library", "forecast", "dated_forecast"):  # A GPU draws other dropout masks.
        others.append(cases.RUNS[name].train(tmp_path / "numpy", 10))
    for other in others:
        cases.assert_as_recorded(cases.predictions(other, name), cases.predictions(trained, name))


def test_a_model_there_is_exported_and_profiled(cupy, tmp_path):
    pytest.importorskip("onnx")
    model = classifier(backend="cupy")
    for name in ("model.onnx", "model.tape"):
        tl.save(model, tmp_path / name)
        loaded = tl.load(tmp_path / name, backend="cupy")
        assert_close(loaded.predict(tokens(2, 3)), model.predict(tokens(2, 3)), 1e-5)
    assert "LSTM" in str(model.profile(tokens(2, 3)))


def test_a_checkpoint_moves_between_cpu_and_gpu(cupy, tmp_path):
    data = tl.sources.Streams(tokens(90), tokens(90, seed=1), streams=3, interval=4)

    def train(backend, steps, folder):
        model = classifier(backend=backend, dtype="float64")
        trainer = tl.Trainer(model, "cross_entropy", tl.optimizers.Adam(eps=1e-4), accumulate=2)
        averaging = [tl.callbacks.WeightAveraging()]
        trainer.fit(data, max_steps=steps, checkpoints=tmp_path / folder, callbacks=averaging)
        return trainer.model.parameters.on_host()

    train("numpy", 3, "moved")
    with pytest.warns(tl.TapeloomWarning, match="backend was 'numpy' and is now 'cupy'"):
        train("cupy", 7, "moved")
    with pytest.warns(tl.TapeloomWarning, match="backend was 'cupy' and is now 'numpy'"):
        moved = train("numpy", 12, "moved")
    assert_close(moved, train("numpy", 12, "still"), 1e-9)
    found, expected = tl.load(tmp_path / "moved", backend="cupy"), tl.load(tmp_path / "still")
    assert isinstance(found.parameters.flat, cupy.ndarray)
    assert_close(found.predict(tokens(2, 3)), expected.predict(tokens(2, 3)), 1e-9)
    assert_close(found.clone(backend="numpy").parameters, expected.parameters, 1e-9)


def test_bad_ids_and_non_finite_steps_are_errors(cupy):
    trainer = tl.Trainer(classifier(backend="cupy"), "cross_entropy")
    for inputs, labels in ((tokens(2, 3) + 7, tokens(2, 3)), (tokens(2, 3), tokens(2, 3) - 7)):
        with pytest.raises(tl.UsageError, match="ids from 0 to 6"):
            trainer.step(inputs, labels)
    trainer.model.parameters["l1.bias_hh"] = np.nan
    before = trainer.model.parameters["l3.weight"].get()
    with pytest.raises(tl.NonFiniteError, match="l1"):
        trainer.step(tokens(2, 3), tokens(2, 3))
    assert_close(trainer.model.parameters["l3.weight"].get(), before, 0)


def test_dropout_and_noise_follow_the_seed_and_have_the_right_spread(cupy):
    ones = np.ones((100, 1, 200), "float32")
    model = chain(("batch", "time", 200), tl.layers.Dropout(0.25), backend="cupy")
    dropped = model.tape(noise=0).forward(ones)
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert_close(model.tape(noise=0).forward(ones), dropped, 0)
    drawn = chain(("batch", "time", 200), tl.layers.Noise(), backend="cupy").predict(ones)
    assert (drawn.mean(), drawn.std()) == pytest.approx((0, 1), abs=0.03)
    model = chain(("batch", "time", 200), tl.layers.RNN(200, "identity", noise=2), backend="cupy")
    assert (model.tape().forward(ones) - model.predict(ones)).std() == pytest.approx(2, abs=0.1)


def test_a_text_model_trains_scores_and_samples(cupy, tmp_path):
    text, recipe = "the loom weaves a tape. " * 40, tl.tasks.TextRecipe(units=8, streams=4)
    found, expected = (
        tl.tasks.TextModel.train(text, recipe=recipe, max_steps=4, backend=name)
        for name in ("cupy", "numpy")
    )
    assert found.score(text).bits_per_char == pytest.approx(
        expected.score(text).bits_per_char, 1e-3
    )
    assert len(found.sample(10)) == 10


def test_only_batches_go_in_and_scalars_come_out(strict):
    loss = tl.losses.CrossEntropy(class_weights=(1,) * 7)
    trainer = tl.Trainer(classifier(backend="cupy"), loss, clip_norm=1.0)
    data = tokens(40, 5), tokens(40, 5, seed=1)
    trainer.fit(data, batch_size=10, max_epochs=1)
    strict_cupy.transfers.clear()
    trainer.fit(data, batch_size=10, max_epochs=2, callbacks=[tl.callbacks.WeightAveraging()])
    assert [size for way, size in strict_cupy.transfers if way == "in"] == [50] * 8
    assert max(size for way, size in strict_cupy.transfers if way == "out") == 2  # Sum and weight.


def test_no_layer_or_loss_moves_more_than_its_inputs_in_a_pass(strict):
    def test(rig):
        model, arrays = rig.model(rig.graph(shifted=True), backend="cupy"), rig.arrays()
        try:
            trainer = tl.Trainer(model, {"output_0": "value"})
            trainer.step(arrays)
        except tl.UsageError:  # There is nothing to train.
            return
        strict_cupy.transfers.clear()
        trainer.step(arrays)
        assert sum(way == "in" for way, _ in strict_cupy.transfers) <= len(arrays)
        assert max(size for way, size in strict_cupy.transfers if way == "out") <= 2

    found = [
        example for cls in built_in("layers") + built_in("losses") for example in examples(cls)
    ]
    each([Rig(example.component, example.inputs) for example in found], test)


def test_the_stand_in_is_strict(strict):
    device, host = strict.ones(3), np.ones(3)
    for mistake in (
        lambda: device + host,
        lambda: host * device,
        lambda: np.exp(device),
        lambda: np.asarray(device),
        lambda: np.sum(device),
        lambda: device[np.array([0])],
        lambda: device.__setitem__(..., host),
        lambda: strict.add(device, [1, 2, 3]),
        lambda: strict.add(device, 1, where=device > 0),
        lambda: strict.take(device, strict.arange(2), mode="clip"),
        lambda: strict.einsum("i->", device, out=device[0]),
    ):
        with pytest.raises(TypeError):
            mistake()


@pytest.mark.parametrize("cupy", ["gpu"], indirect=True)
def test_cupy_has_all_that_the_stand_in_has(cupy):
    assert all(isinstance(getattr(cupy, name), cupy.ufunc) for name in strict_cupy.UFUNCS)
    for name, keywords in strict_cupy.METHODS.items():
        signature = getattr(cupy.ndarray, name).__doc__.splitlines()[0]
        assert all(keyword in signature for keyword in keywords.split()), name
    for name, keywords in strict_cupy.FUNCTIONS.items():
        accepted = inspect.signature(getattr(cupy, name)).parameters
        assert "kwargs" in accepted or set(keywords.split()) <= accepted.keys(), name


def test_without_a_gpu_the_message_says_so(strict):
    def absent(_):
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")

    strict.cuda.runtime.getDeviceProperties = absent
    with pytest.raises(tl.PluginError, match=r"found no GPU .*cudaErrorNoDevice"):
        mlp(backend="cupy")


def test_missing_headers_give_a_message(strict):
    def fail(*_):
        raise strict.cuda.compiler.CompileException('cannot open source file "cuda_fp16.h"')

    strict.ones = fail
    with pytest.raises(tl.PluginError, match=r"cuda_fp16.h.*with its headers"):
        mlp(backend="cupy")


def test_cupy_13_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", strict_cupy.module(13))
    with pytest.raises(tl.PluginError, match=r"needs CuPy 14 or later, but found 13\.0"):
        mlp(backend="cupy")


def test_a_model_stays_on_its_device_whichever_is_current(strict, tmp_path):
    data, models = (tokens(20, 5), tokens(20, 5, seed=1)), [classifier(backend="numpy")]
    with strict.cuda.Device(1):
        models.append(classifier(backend="cupy"))
    assert models[1].backend.processor() == "strict stand-in 1"

    def use(model):
        folder, weighted = tmp_path / model.backend.name, tl.losses.CrossEntropy((1,) * 7)
        for steps in (3, 7):
            trainer = tl.Trainer(model, weighted, "sgd", accumulate=2, metrics=["accuracy"])
            kept = [tl.callbacks.EarlyStopping(), tl.callbacks.WeightAveraging()]
            options = {"validation": data, "callbacks": kept, "checkpoints": folder}
            trainer.fit(data, batch_size=10, max_steps=steps, **options)
        trainer.apply_gradients(trainer.gradients(*data)[1])
        tl.save(trainer, folder.with_suffix(".tape"))
        tape, stream = model.tape(), model.stream()
        tape.backward(tape.forward(data[0]))
        stream.feed(tokens(2, 3))
        stream.reset([1])
        return {
            "predicted": trainer.best_model().predict(data[0]),
            "stepped": stream.step(tokens(2)),
            **stream.state,
        }

    assert_close(*map(use, models), 1e-4)
    assert strict.cuda.runtime.getDevice() == 0


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(tl.PluginError, match=r"pip install 'tapeloom\[cuda\]'"):
        mlp(backend="cupy")


def test_it_is_never_the_default(strict):
    assert mlp().backend.name != "cupy"


@pytest.mark.parametrize("build", [wired, traced])
def test_rounded_quotients_and_remainders_are_numpys(cupy, build):
    x = np.array([[1, 0.1], [-1, 0.1], [3, np.inf], [-3, np.inf], [5, 0], [-6, 2]])
    for function in (np.floor_divide, np.remainder):
        model = build(
            lambda x, f=function: f(x[:, 0], x[:, 1]), x.shape, dtype="float64", backend="cupy"
        )
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(model.predict(x), function(*x.T))


def test_windows_transforms_and_assignment_agree_with_numpy(cupy):
    def function(x):
        y = np.cumprod(np.tanh(x) + 1, 1)
        y[(x[:, 0] > 0).astype(int), :2] = x[:, 2:4]
        frames = np.lib.stride_tricks.sliding_window_view(y, 4, 1)[:, ::3]
        return np.linalg.inv(abs(np.fft.rfft(frames[:, :3])))

    x = normal(5, 40, dtype="float64")
    expected, found = (
        gradient(traced(function, x.shape, dtype="float64", backend=name), x)
        for name in ("numpy", "cupy")
    )
    np.testing.assert_allclose(found, expected, 1e-7, 1e-9)
