"""Checks on optimizers, schedules, callbacks and backends."""

import itertools
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import take_snapshot
from tapeloom_plugins.tools.conformance.comparing import (
    ROUNDING,
    SINGLE_PRECISION,
    difference,
    require,
    require_alike,
)
from tapeloom_plugins.tools.conformance.example import Example, fresh
from tapeloom_plugins.tools.conformance.rig import Rig, run
from tapeloom_plugins.tools.conformance.surroundings import other_backends, temporary_folder

_STEPS, _BREAK = 14, 5  # Three steps make an epoch, so the break falls inside one.
_NUMBERS = itertools.count()


def small_model(dtype: str = "float32", backend: str = "numpy") -> tl.Model:
    """Return a network of two dense layers, from 6 features to 2."""
    x = tl.Input("x", ("batch", 6))
    y = tl.layers.Dense(2)(tl.layers.Dense(5, "tanh")(x, name="hidden"), name="head")
    return tl.Model(x, y, dtype=dtype, backend=backend, threads=1)


def small_trainer(part: object = None, **placement: str) -> tl.Trainer:
    """Return a trainer of `small_model` that uses `part` if it is an optimizer or schedule."""
    optimizer = part if isinstance(part, tl.Optimizer) else tl.optimizers.Adam(lr=0.3)
    schedule = part if isinstance(part, tl.Schedule) else None
    return tl.Trainer(small_model(**placement), "mse", optimizer, schedule=schedule)


def fit(trainer: tl.Trainer, steps: int = _STEPS, part: object = None) -> dict[str, Any]:
    """Train up to a total of `steps`, and return all that a resumed run must reproduce."""
    random = np.random.default_rng(0)
    data, validation = ((random.normal(size=(n, 6)), random.normal(size=(n, 2))) for n in (11, 4))
    callbacks = [part] if isinstance(part, tl.Callback) else []
    trainer.fit(data, batch_size=4, max_steps=steps, validation=validation, callbacks=callbacks)
    snapshot = take_snapshot(trainer)
    kept = {section: snapshot[section] for section in ("parameters", "optimizer", "kept")}
    return {"steps": trainer.progress.steps, **kept}


def _whole_run(example: Example, **placement: str) -> dict[str, object]:
    with temporary_folder() as folder:
        part = fresh(example, folder)
        return fit(small_trainer(part, **placement), part=part)


def repeatability(example: Example) -> None:
    """Two runs with the same seed give the same bits."""
    message = "In a second run with the same seed, {}. Keep no state on the class or module."
    require_alike(_whole_run(example), _whole_run(example), message)


def exact_resume(example: Example) -> None:
    """A run that is saved and loaded in the middle of an epoch ends as an unbroken one does."""
    with temporary_folder() as folder, temporary_folder() as own:
        part = fresh(example, own)
        trainer = small_trainer(part)
        fit(trainer, _BREAK, part)
        tl.save(trainer, folder / "run.tape")
        resumed = tl.load_trainer(folder / "run.tape", backend="numpy", threads=1)
        _whole_run(example)  # Overwrites any global state, which a new process would not have.
        got = fit(resumed, part=fresh(example, own))
    home = "update.state" if isinstance(part, tl.Optimizer) else "the state that is saved for it"
    message = f"After a resume, {{}} as in an unbroken run. Keep all that changes in {home}."
    require_alike(got, _whole_run(example), message)


def separate_runs(example: Example) -> None:
    """An optimizer's run is the same whatever other runs do, before it or between its steps."""
    data = np.random.default_rng(0).normal(size=(6, 4, 6))

    def start(name: str, seed: int = 0) -> tl.Trainer:
        x = tl.Input("x", ("batch", 6))
        model = tl.Model(x, tl.layers.Dense(2)(x, name=name), backend="numpy", threads=1)
        flat = model.parameters.flat
        flat[...] = np.random.default_rng(seed).uniform(-0.5, 0.5, flat.shape)
        return tl.Trainer(model, "mse", attrs.evolve(example.component))

    def weights(*trainers: tl.Trainer) -> list[tl.Array]:
        for inputs, trainer in itertools.product(data, trainers):
            trainer.step(inputs, inputs[:, :2])
        return list(trainers[-1].model.parameters.values())

    # State that is kept by a parameter's name starts clean only under a name that is new.
    name, second, third = (f"dense_{next(_NUMBERS)}" for _ in range(3))
    expected = weights(start(name))
    message = (
        "{} as in a run on its own. It keeps state in a module global or a class attribute, which "
        "runs share and checkpoints miss. Keep it in update.state."
    )
    require_alike(weights(start(name, 1), start(name)), expected, f"Beside another run, {message}")
    if not difference(weights(start(second)), expected):  # The name alone makes no difference.
        weights(start(third, 1))
        require_alike(weights(start(third)), expected, f"After another run, {message}")


def loaded_weights(example: Example) -> None:
    """Weights that are loaded in mid-run are not undone by a copy that the optimizer keeps."""
    fit(trainer := small_trainer(attrs.evolve(example.component)), _BREAK)
    loaded = {name: array + 100 for name, array in trainer.model.parameters.items()}
    tl.load_weights(trainer.model, loaded)
    trainer.groups["default"].lr = 0.0
    fit(trainer)
    require(
        all(abs(array - loaded[k]).max() < 10 for k, array in trainer.latest_weights().items()),
        "It undoes weights that are loaded in mid-run. Define follow_weights for its copy of them.",
    )


def backends(example: Example) -> None:
    """An optimizer moves the weights alike on every installed backend."""

    def moved(backend: str) -> dict[str, tl.Array]:
        # Each backend is given the same gradients, as an optimizer may magnify their rounding.
        trainer = small_trainer(attrs.evolve(example.component), backend=backend)
        weights, random = trainer.model.parameters, np.random.default_rng(0)
        for _ in range(3):
            trainer.apply_gradients({k: random.normal(size=w.shape) for k, w in weights.items()})
        return weights.copied()

    expected = moved("numpy")
    with other_backends() as names:
        for name in names:
            require_alike(moved(name), expected, f"On {name}, {{}} as on numpy.", SINGLE_PRECISION)


def shapes_and_dtypes(example: Example) -> None:
    """An optimizer's state is arrays, in the parameter's precision, that it changes in place."""
    for dtype in ("float32", "float64"):
        update = _update(example.component, np.linspace(-1, 1, 12, dtype=dtype))
        slots = dict(update.state)
        for slot, array in slots.items():
            require(isinstance(array, np.ndarray), f"start gives {array!r} for {slot!r}, no array.")
            require(
                array.dtype.kind != "f" or array.dtype == dtype,
                f"start gives {array.dtype} for {slot!r} of a {dtype} parameter. Use zeros_like.",
            )
            require(
                not example.component.elementwise or array.shape == update.parameter.shape,
                f"start gives shape {array.shape} for {slot!r}, but an elementwise optimizer's "
                f"state must have the parameter's shape, {update.parameter.shape}.",
            )
        parameter = update.parameter
        _apply(example.component, update, 1, np.ones(12))
        replaced = [k for k in slots | update.state if update.state.get(k) is not slots.get(k)]
        require(
            not replaced and update.parameter is parameter,
            f"update replaces {replaced or 'the parameter'}, which is then lost. Change arrays in "
            "place, with += or [...] =, and create them all in start.",
        )


def descent(example: Example) -> None:
    """An optimizer lowers the loss, obeys the learning rate and copes with zero gradients."""
    optimizer, start = example.component, np.linspace(-1, 1, 12)
    update = _update(optimizer, start)
    for count in range(1, 6):
        _apply(optimizer, update, count, update.parameter.reshape(-1))
    require(
        np.square(update.parameter).sum() < np.square(start).sum(),
        "Five updates do not lower a sum of squares. Subtract the step from update.parameter.",
    )
    update = _update(optimizer, start, rate=0.0)
    _apply(optimizer, update, 1, start)
    message = "At a rate of 0, {} as before. Use update.lr, which follows the schedule."
    require_alike(update.parameter.reshape(-1), start, message, ROUNDING)
    update = _update(optimizer, start)
    _apply(optimizer, update, 1, np.zeros(12))
    require(np.isfinite(update.parameter).all(), "A gradient of 0 gives a NaN or infinite weight.")


def merged_ranges(example: Example) -> None:
    """An `elementwise` optimizer gives the same result however the parameters are cut up.

    A norm or a limit may act only on large or small values or late in a run, and a rule may go by
    a parameter's name or its number of axes, so all of those vary.
    """
    optimizer, random = example.component, np.random.default_rng(0)
    merged = {"hidden.weight": np.arange(12)}
    apart = {"hidden.weight": np.arange(6), "hidden.bias": np.arange(6, 11), "norm.weight": [11]}
    matrix = {"hidden.weight": np.arange(12).reshape(3, 4)}
    for weight_scale, gradient_scale in itertools.product((1, 1e-3, 1e3), repeat=2):
        start = weight_scale * random.normal(size=12)
        gradients = gradient_scale * random.normal(size=(30, 12))
        gradients[20, :6] = 0
        expected = _moved(optimizer, start, gradients, merged)
        for how, parts in (("cut into three parameters", apart), ("as a matrix", matrix)):
            try:
                got = _moved(optimizer, start, gradients, parts)
            except (ValueError, IndexError):
                if parts is apart:
                    raise
                continue  # It may count on the flat arrays that it is promised.
            message = (
                f"With the range {how}, {{}}. It looks across elements, or at a parameter's name "
                "or shape: set elementwise = False."
            )
            require_alike(got, expected, message, ROUNDING)


def _moved(
    optimizer: tl.Optimizer, start: tl.Array, gradients: tl.Array, parts: dict[str, Any]
) -> tl.Array:
    """Return `start` after an update for each gradient. `parts` has each parameter's indices."""
    updates = [attrs.evolve(_update(optimizer, start[at]), name=name) for name, at in parts.items()]
    for count, gradient in enumerate(gradients, 1):
        for update in updates:
            _apply(optimizer, update, count, gradient[parts[update.name]], whole=False)
    moved: tl.Array = np.concatenate([update.parameter.ravel() for update in updates])
    return np.nan_to_num(moved)  # Diverging at an extreme scale is no fault here.


def _update(optimizer: tl.Optimizer, values: tl.Array, rate: float | None = None) -> tl.Update:
    parameter = values.copy() if optimizer.elementwise else values.reshape(3, -1).copy()
    state, rate = optimizer.start(np, parameter), optimizer.lr if rate is None else rate
    shared = optimizer.start_shared(np)
    return tl.Update(np, "weight", parameter, np.empty_like(parameter), state, rate, 0, shared)


def _apply(
    optimizer: tl.Optimizer,
    update: tl.Update,
    count: int,
    gradient: tl.Array,
    *,
    whole: bool = True,
) -> None:
    update.count, update.gradient[...] = count, gradient.reshape(update.gradient.shape)
    with np.errstate(all="ignore"):
        if whole:  # A statistic over all parameters cannot be taken from a part of them.
            optimizer.update_shared(update.shared, [update])
        optimizer.update(update)


def factors(example: Example) -> None:
    """A schedule's factors are finite and not negative, however long the run."""
    for update in (*range(20), 1000, 10**6):
        factor = example.component.factor(update, {})
        require(0 <= factor < np.inf, f"The factor for update {update} is {factor!r}.")


def backend_agreement(name: str) -> None:
    """A backend that is installed runs layers and optimizers as NumPy does."""
    message = f"On {name}, {{}} as on numpy."
    for layer in (tl.layers.Dense(4, "relu"), tl.layers.LSTM(4), tl.layers.GRU(4)):
        rig = Rig(layer, (("batch", "time", 6),))
        got, expected = (
            run(rig.model(dtype="float32", backend=backend), rig.arrays())
            for backend in (name, "numpy")
        )
        require_alike(got, expected, f"For {type(layer).__name__}: {message}", SINGLE_PRECISION)
    got, expected = (fit(small_trainer(backend=b), 3)["parameters"] for b in (name, "numpy"))
    require_alike(got, expected, message, SINGLE_PRECISION)
