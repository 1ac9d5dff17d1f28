"""A deliberately wrong plugin for each check on what is not a layer."""

import collections
import itertools

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import BACKENDS
from support.conformance import run_checks
from tapeloom import testing
from tapeloom.extend import Backend, import_extra, registry

Tape = registry.find("serializers", "Tape")


class WrongSlope(tl.Activation):
    def forward(self, xp, x):
        return xp.tanh(x)

    def slope(self, xp, x, y):
        return 1 - y


class FactorByBackend(tl.Activation):
    def forward(self, xp, x):
        return x * (0.5 if isinstance(x, np.ndarray) else 0.4)

    def slope(self, xp, x, y):
        return 0 * x + 0.5


class WrongDerivative(tl.Loss):
    def measure(self, call, target, losses, weights):
        losses[...] = (call.input - target) ** 2

    def differentiate(self, call, target, gradient):
        gradient[...] = call.input - target


class Descent(tl.Optimizer):
    def update(self, update):
        update.parameter -= update.lr * update.gradient


class Ascent(tl.Optimizer):
    def update(self, update):
        update.parameter += update.lr * update.gradient


class IgnoresSchedule(tl.Optimizer):
    def update(self, update):
        update.parameter -= self.lr * update.gradient


class DividesByZero(tl.Optimizer):
    def update(self, update):
        update.parameter -= update.lr * update.gradient / abs(update.gradient)


class Float64State(Descent):
    def start(self, xp, parameter):
        return {"sum": xp.zeros(parameter.shape)}


class ReplacesState(Descent):
    def start(self, xp, parameter):
        return {"sum": xp.zeros_like(parameter)}

    def update(self, update):
        update.state["sum"] = update.state["sum"] + update.gradient


class NormAcrossRange(tl.Optimizer):
    elementwise = True

    def update(self, update):
        update.parameter -= update.lr * update.gradient / (1 + np.linalg.norm(update.gradient))


class StateOnClass(tl.Optimizer):
    counter = itertools.count(1)

    def update(self, update):
        update.parameter -= update.lr * update.gradient / next(self.counter)


@attrs.frozen
class StateOnInstance(tl.Optimizer):
    sums: dict = attrs.field(init=False, eq=False, factory=lambda: collections.defaultdict(float))

    def update(self, update):
        self.sums[update.name] += update.gradient
        update.parameter -= update.lr * self.sums[update.name]


class ClipsLargeNorms(tl.Optimizer):
    elementwise = True

    def update(self, update):
        update.parameter -= update.lr * update.gradient / max(1, abs(update.gradient).max() / 50)


class DecaysByName(Descent):
    elementwise = True

    def update(self, update):
        update.parameter *= 1 if update.name.endswith("bias") else 1 - update.lr
        super().update(update)


class DecaysMatrices(Descent):
    elementwise = True

    def update(self, update):
        update.parameter *= 1 - update.lr * (update.parameter.ndim > 1)
        super().update(update)


SUMS, ORIGINS = {}, {}


class StateInModule(tl.Optimizer):
    def update(self, update):
        SUMS[update.name] = update.gradient + (SUMS[update.name] if update.count > 1 else 0)
        update.parameter -= update.lr * SUMS[update.name]


class OriginInModule(tl.Optimizer):
    def update(self, update):
        origin = ORIGINS.setdefault(update.name, update.parameter.copy())
        update.parameter -= update.lr * (update.gradient + update.parameter - origin)


class GlobalNoise(tl.Optimizer):
    def update(self, update):
        update.parameter -= update.lr * update.gradient * np.random.random()


class GoesNegative(tl.Schedule):
    def factor(self, update, state):
        return 1 - update / 100


class UnsavedCounter(tl.Callback):
    steps = 0

    def on_step(self, trainer, loss):
        self.steps += 1
        trainer.model.parameters.flat[...] *= 1 - 0.01 * self.steps


class OwnGenerator(tl.Initializer):
    random = np.random.default_rng(0)

    def sample(self, random, shape):
        return self.random.normal(size=shape)


class BatchAverage(tl.Metric):
    def measure(self, xp, prediction, target):
        return prediction.mean()


class OwnShuffle(tl.Source):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def identity(self):
        return "rows"

    def batches(self, epoch, random):
        for _ in range(4):
            yield self.random.normal(size=(2, 3)), np.zeros((2, 1))


class Format(tl.Serializer):
    suffixes = (".wrong",)

    def write(self, snapshot, file):
        Tape().write(snapshot, file)

    def read(self, path):
        return Tape().read(path)


class EmptiesSnapshot(Format):
    def write(self, snapshot, file):
        super().write(snapshot, file)
        snapshot["parameters"].clear()


class RoundsWeights(Format):
    def read(self, path):
        snapshot = super().read(path)
        return snapshot | {"parameters": {k: a.round(1) for k, a in snapshot["parameters"].items()}}


class HalfPrecision(Format):
    def read(self, path):
        snapshot = super().read(path)
        halved = {k: a.astype("f2").astype(a.dtype) for k, a in snapshot["parameters"].items()}
        return snapshot | {"parameters": halved}


def with_metadata(change):
    class Changing(Format):
        def read(self, path):
            snapshot = super().read(path)
            return snapshot | {"metadata": change(snapshot["metadata"])}

    return Changing


def converting(cls, convert):
    return with_metadata(
        lambda kept: {k: convert(v) if isinstance(v, cls) else v for k, v in kept.items()}
    )


class LeaksKeyError(Format):
    def read(self, path):
        try:
            return super().read(path)
        except tl.FileError:
            raise KeyError("graph") from None


class SkipsUpdates(Backend):
    name = "wrong"

    def prepare_update(self, optimizer, updates):
        return lambda lr, count, factor: None


class Version3(Descent):
    schema_version = 3


@pytest.mark.parametrize(
    ("kind", "thing", "check", "words"),
    [
        ("activations", WrongSlope, "gradients", "but finite differences"),
        ("losses", WrongDerivative, "gradients", "but finite differences"),
        ("optimizers", Ascent, "descent", "do not lower a sum of squares"),
        ("optimizers", IgnoresSchedule, "descent", "Use update.lr"),
        ("optimizers", DividesByZero, "descent", "A gradient of 0"),
        ("optimizers", Float64State, "shapes and dtypes", "float64 for 'sum'"),
        ("optimizers", ReplacesState, "shapes and dtypes", r"replaces \['sum'\]"),
        ("optimizers", NormAcrossRange, "merged ranges", "set elementwise = False"),
        ("optimizers", ClipsLargeNorms, "merged ranges", "set elementwise = False"),
        ("optimizers", DecaysByName, "merged ranges", "set elementwise = False"),
        ("optimizers", DecaysMatrices, "merged ranges", "as a matrix"),
        ("optimizers", StateInModule, "separate runs", "Beside another run.*module global"),
        ("optimizers", OriginInModule, "separate runs", "module global"),
        ("optimizers", StateOnClass, "separate runs", "class attribute"),
        ("optimizers", GlobalNoise, "repeatability", "global randomness, from np.random"),
        ("optimizers", StateOnClass, "repeatability", "no state on the class"),
        ("optimizers", StateOnInstance, "exact resume", "in update.state"),
        ("optimizers", Version3, "migrator chain", "No migrators lead from version 1 to 2"),
        ("schedules", GoesNegative, "factors", "update 1000 is -9"),
        ("callbacks", UnsavedCounter, "exact resume", "After a resume"),
        ("initializers", OwnGenerator, "sampling", "only the generator handed over"),
        ("metrics", BatchAverage, "measuring", r"For 7 rows, measure gives shape \(\)"),
        ("sources", OwnShuffle, "exact resume", "Depend only on the arguments"),
        ("serializers", EmptiesSnapshot, "untouched inputs", "write changes the snapshot"),
        ("serializers", RoundsWeights, "save and load", "From the model read back"),
        ("serializers", HalfPrecision, "exact resume", "After a resume"),
        ("serializers", with_metadata(lambda kept: {}), "metadata", "It drops"),
        ("serializers", converting(tuple, list), "metadata", r"changes metadata\['tuple'\]"),
        ("serializers", converting(float, np.array), "metadata", "changes metadata"),
        ("serializers", converting(np.ndarray, np.ndarray.tolist), "metadata", "changes metadata"),
        ("serializers", LeaksKeyError, "damaged files", "Raise tapeloom.FileError"),
        ("backends", SkipsUpdates, "backends", "On local:Wrong"),
        ("commands", print, "loading", "not a click command"),
        ("layers", tl.Lazy("no_such_module:Layer"), "loading", "No module named"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_mistake_is_found(register, kind, thing, check, words):
    register(**{kind: {"Wrong": thing}})
    with pytest.raises(testing.ConformanceError, match=f"^{kind}.Wrong.*: {check}: .*{words}"):
        run_checks(check)


def test_an_optimizer_may_magnify_the_rounding_of_gradients(register):
    class Whitened(tl.Optimizer):
        def update(self, update):
            # The directions that a gradient of low rank lacks are made of its rounding.
            left, _, right = np.linalg.svd(np.atleast_2d(update.gradient), full_matrices=False)
            update.parameter -= update.lr * (left @ right).reshape(update.parameter.shape)

    register(optimizers={"Whitened": Whitened})
    run_checks("backends")


def test_the_right_ones_pass(register):
    register(optimizers={"Descent": Descent}, serializers={"Format": Format})
    testing.check("local")


@pytest.mark.skipif("numba" not in BACKENDS, reason="there is only one backend")
@pytest.mark.parametrize("check", ["backends", "backends, in a cell"])
def test_an_activation_that_differs_between_backends(register, check):
    register(activations={"Wrong": FactorByBackend})
    with pytest.raises(testing.ConformanceError, match=r"On numba, .* as on numpy"):
        run_checks(check)


@pytest.mark.parametrize(
    ("versions", "words"),
    [
        ([1], "No migrators lead from version 2 to 3"),
        ([1, 2, 2], "2 migrators lead from version 2 to 3"),
        ([1, 2, 3], "so it never runs"),
    ],
)
def test_an_incomplete_migrator_chain(register, versions, words):
    steps = {f"step_{at}": tl.Migrator(Version3, v, dict) for at, v in enumerate(versions)}
    register(optimizers={"Version3": Version3}, migrators=steps)
    with pytest.raises(testing.ConformanceError, match=words):
        run_checks("migrator chain")


@attrs.frozen
class Version2(tl.Layer):
    gain: float = 0.0

    schema_version = 2

    def parameters(self, x):
        return {"weight": tl.Parameter(x.shape[-1:], 1.0)}

    def forward(self, call):
        call.output[...] = self.gain * call.input * call.parameters["weight"]


def rename_and_invert(saved):
    saved["settings"]["gain"] = 1 / saved["settings"].pop("divisor")
    saved["arrays"]["weight"] = saved["arrays"].pop("matrix")[0, :, 0]


def refuse_old_files(saved):
    raise tl.FileError("Version 1 cannot be upgraded.")


def fail_after_renaming(saved):
    saved["settings"]["gain"] = saved["settings"].pop("factor")
    raise NotImplementedError


@pytest.mark.parametrize("step", [rename_and_invert, refuse_old_files, dict, lambda saved: None])
def test_a_right_migrator_passes_without_an_old_file(register, step):
    register(layers={"Version2": Version2}, migrators={"step": tl.Migrator(Version2, 1, step)})
    run_checks("migrator runs")


@pytest.mark.parametrize(
    ("subject", "step", "words"),
    [
        (Version2, lambda saved: 1 / 0, "ZeroDivisionError"),
        ("mine", lambda saved: 1 / 0, "ZeroDivisionError"),
        (Version2, lambda saved: saved["parameters"], "KeyError"),
        (Version2, lambda saved: saved.settings, "AttributeError"),
        (Version2, lambda: None, "TypeError"),
        (Version2, fail_after_renaming, "NotImplementedError"),
        (Version2, lambda saved: saved["settings"].pop("factor"), "It returns"),
        (Version2, lambda saved: saved["arrays"]["weight"].flaten(), "flaten"),
    ],
)
def test_a_migrator_that_fails_on_any_file(register, subject, step, words):
    register(layers={"Version2": Version2}, migrators={"step": tl.Migrator(subject, 1, step)})
    with pytest.raises(testing.ConformanceError, match=words):
        run_checks("migrator runs")


def test_a_gap_in_a_formats_chain(register):
    register(migrators={f"step_{v}": tl.Migrator("mine", v, dict) for v in (1, 3)})
    with pytest.raises(testing.ConformanceError, match="from version 2 to 3"):
        testing.check("local")


@pytest.mark.parametrize("subject", ["no-such-plugin", 3])
def test_nothing_to_check_is_an_error(subject):
    with pytest.raises(tl.UsageError):
        testing.check(subject)


def test_a_plugin_that_lacks_an_extra_is_skipped_as_a_built_in_is(register):
    @attrs.frozen
    class Optional(tl.Initializer):
        def sample(self, *arguments):
            import_extra("no_such_module", "plot", "This initializer")

    register(initializers={"Optional": Optional})
    with pytest.raises(testing.ConformanceError, match="needs no_such_module"):
        run_checks("sampling")
    testing.check("local")
