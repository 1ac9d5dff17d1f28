"""Programs for `mpiexec` to run: `python -m support.ranks NAME ARGUMENT...`.

Starting a job is slow, so one job runs many checks, and writes each one's outcome to a file.
"""

import contextlib
import hashlib
import io
import json
import mmap
import os
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal, strict_cupy
from support.training import SEQUENCE, as_bytes, assert_close, mlp, regression

CHECKS = {}
TOLERANCES = {"float32": 2e-5, "float64": 1e-11}


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def check(function):
    CHECKS[function.__name__] = function
    return function


def assert_same_everywhere(value):
    assert len({repr(as_bytes(found)) for found in world().allgather(value)}) == 1


def digest(trainer):
    return hashlib.sha256(trainer.model.parameters.flat.tobytes()).hexdigest()


def assert_ranks_equal_one_process(make_model, loss, data, backend, metrics=(), **fitting):
    """Train alone and on all ranks. Momentum, unlike Adam, does not magnify rounding."""
    for dtype, tolerance in TOLERANCES.items():
        alone, shared = (
            tl.Trainer(
                make_model(dtype=dtype, backend=backend),
                loss,
                tl.optimizers.SGD(lr=0.05, momentum=0.9),
                metrics=metrics,
                clip_norm=1.0,
                accumulate=fitting.get("accumulate", 1),
                strategy=strategy,
            )
            for strategy in (None, "mpi")
        )
        size, start = fitting.get("batch_size", 8), digest(shared)
        for trainer in (alone, shared):
            trainer.fit(data, batch_size=size, max_epochs=2, validation=data)
        assert_same_everywhere([digest(shared), shared.progress.history, shared.carried])
        assert digest(shared) != start
        assert_close(shared.model.parameters, alone.model.parameters, tolerance)
        assert_close(shared.carried, alone.carried, tolerance)
        for found, expected in zip(shared.progress.history, alone.progress.history, strict=True):
            assert_close(found, expected, tolerance)


@check
def unlike_processors_do_not_drift_apart(backend, folder):
    model = mlp(backend=backend)
    model.backend.processor = lambda: f"kind {world().rank}"
    trainer = tl.Trainer(model, "mse", strategy="mpi")
    trainer.step(*regression())
    model.parameters.flat += 1e-3 * world().rank  # As if it had rounded otherwise.
    trainer.step(*regression())
    assert_same_everywhere(digest(trainer))


@check
def sequences_of_different_lengths(backend, folder):
    def make(**options):
        x = tl.Input("x", ("batch", "time", 2))
        hidden = tl.layers.GRU(3, bidirectional=True)(x)
        return tl.Model(x, tl.layers.Dense(2)(tl.layers.BatchNorm(axis=-1)(hidden)), **options)

    random = np.random.default_rng(0)
    rows = [random.standard_normal((length, 2)) for length in (3, 3, 3, 5, 4, 6, 3, 5, 2)]
    assert_ranks_equal_one_process(make, "mse", (rows, list(map(np.cos, rows))), backend, ["mae"])


def normalised(**options):
    layers = tl.layers
    return chain(("batch", 3), layers.Dense(5), layers.BatchNorm(), layers.Dense(2), **options)


def recurrent(**options):
    return chain(SEQUENCE, tl.layers.LSTM(4), tl.layers.Dense(2), **options)


@check
def last_batches_with_fewer_rows_than_ranks(backend, folder):
    for rows in (17, 18, 21):
        assert_ranks_equal_one_process(mlp, "mse", regression(rows), backend, ["rmse"])


@check
def sample_weights_with_accumulation(backend, folder):
    weights = np.abs(normal(21)) * (np.arange(21) % 3 > 0)
    for loss in ("mse", tl.losses.Huber(reduction="sum")):
        assert_ranks_equal_one_process(mlp, loss, (*regression(21), weights), backend, accumulate=2)


@check
def masks_that_empty_whole_shards(backend, folder):
    inputs, mask = normal(13, 5, 3), np.arange(5) < np.array([5, 2, *[0] * 9, 1, 3])[:, None]
    data = tl.Batch(inputs, (inputs[..., 0] > 0).astype(int), mask=mask)
    loss = tl.losses.CrossEntropy(class_weights=(1.0, 3.0))
    assert_ranks_equal_one_process(recurrent, loss, data, backend, ["accuracy"], batch_size=5)


@check
def batch_norm_of_rows(backend, folder):
    for rows in (17, 21):
        assert_ranks_equal_one_process(normalised, "mse", regression(rows), backend)


@check
def batch_norm_of_images(backend, folder):
    def model(**options):
        layers = tl.layers
        stack = layers.Conv2d(2, 3, padding=1), layers.BatchNorm(), layers.Flatten()
        return chain(("batch", 1, 8, 8), *stack, layers.Dense(2), **options)

    data = normal(11, 1, 8, 8), np.arange(11) % 2
    assert_ranks_equal_one_process(model, "cross_entropy", data, backend, batch_size=5)


@check
def parallel_streams(backend, folder):
    sequences = [normal(length, 3, seed=length) for length in (9, 4, 17, 6, 11, 3, 8)]
    targets = [sequence[:, :2].cumsum(axis=0) for sequence in sequences]
    for streams, depth in ((5, 3), (2, 5)):
        data = tl.sources.Streams(sequences, targets, streams=streams, interval=3, depth=depth)
        assert_ranks_equal_one_process(recurrent, "mse", data, backend)


@check
def a_scan_over_parallel_streams(backend, folder):
    def model(**options):
        x, gain = tl.Input("x", ("batch", "time")), tl.Input("gain", ("batch",))
        decay = tl.Parameter((), 0.5, name="decay")
        _, y = tl.scan(lambda s, now: (decay * s + gain * now, s), decay, x)
        return tl.Model([x, gain], y, **options)

    rows, constants = [normal(n, seed=n) for n in (9, 4, 7, 6)], {"gain": normal(4)}
    data = tl.sources.Streams({"x": rows}, rows, constants=constants, streams=3, interval=3)
    assert_ranks_equal_one_process(model, "mse", data, backend)


@check
def device_arrays_pass_through_the_host(backend, folder):
    alone = tl.Trainer(normalised(backend=backend), "mse", "sgd")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", strict_cupy.module())
        model = normalised(backend="cupy")
    for trainer in (alone, tl.Trainer(model, "mse", "sgd", strategy="mpi")):
        trainer.fit(regression(17), batch_size=8, max_epochs=1)
    assert_close(model.parameters.on_host(), alone.model.parameters, 1e-5)


@check
def steps_start_from_the_weights_of_rank_0(backend, folder):
    alone = tl.Trainer(mlp(backend=backend), "mse", "sgd")
    shared = tl.Trainer(mlp(backend=backend, seed=world().rank), "mse", "sgd", strategy="mpi")
    assert_close(shared.step(*regression()), alone.step(*regression()), 1e-6)
    assert_close(shared.gradients(*regression())[1], alone.gradients(*regression())[1], 1e-6)
    assert_same_everywhere(digest(shared))


@check
def ranks_with_different_data_are_refused(backend, folder):
    trainer = tl.Trainer(mlp(backend=backend), "mse", strategy="mpi")
    with pytest.raises(tl.UsageError, match="same seed and the whole data"):
        trainer.fit(regression(seed=world().rank), max_epochs=1)


@check
def ranks_out_of_step_are_told_so(backend, folder):
    trainer = tl.Trainer(mlp(backend=backend), "mse", strategy="mpi")
    trainer.step(*regression())
    with pytest.raises(tl.UsageError, match="out of step"):
        trainer.evaluate(regression()) if world().rank else trainer.step(*regression())


class At(tl.Callback):
    """Call `action` after one step, on the last rank alone."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, trainer, loss):
        if trainer.progress.steps == self.step and world().rank == world().size - 1:
            self.action()


@check
def one_rank_can_stop_them_all(backend, folder):
    trainer, last = tl.Trainer(mlp(backend=backend), "mse", strategy="mpi"), world().size - 1
    trainer.fit(regression(), max_steps=9, max_seconds=0 if world().rank == last else None)
    assert trainer.progress.steps == 0
    cancellation = tl.callbacks.Cancellation()
    trainer.fit(regression(), max_steps=9, callbacks=[At(3, cancellation.cancel), cancellation])
    assert trainer.progress.steps == 3
    trainer.fit(regression(), max_steps=9, callbacks=[At(5, trainer.stop)])
    assert trainer.progress.steps == 5


@check
def early_stopping_is_decided_together(backend, folder):
    inputs, targets = regression()
    alone, shared = (tl.Trainer(mlp(backend=backend), "mse", strategy=s) for s in (None, "mpi"))
    for trainer in (alone, shared):
        stopping = tl.callbacks.EarlyStopping(2, min_delta=0.1)
        trainer.fit((inputs, targets), validation=(inputs, -targets), callbacks=[stopping])
    assert shared.progress.epochs == alone.progress.epochs == 3
    assert_close(shared.best_model().parameters, alone.best_model().parameters, 1e-5)


@check
def a_non_finite_row_stops_every_rank_and_changes_nothing(backend, folder):
    trainer = tl.Trainer(normalised(backend=backend), "mse", strategy="mpi")
    (inputs, targets), before = regression(), digest(trainer)
    inputs[-1] = np.nan
    with pytest.raises(tl.NonFiniteError, match=r"Step 1 .* l0"):
        trainer.step(inputs, targets)
    with pytest.raises(tl.NonFiniteError, match=r"Step 1 .* l0"):
        trainer.fit((inputs, targets), max_epochs=1)
    assert digest(trainer) == before
    trainer.step(*regression())
    assert_same_everywhere(digest(trainer))


@check
def an_error_on_one_rank_is_raised_on_all(backend, folder):
    trainer = tl.Trainer(normalised(backend=backend), "cross_entropy", strategy="mpi")
    inputs, labels = normal(6, 3), np.array([0, 1, 0, 1, 0, 7])
    with pytest.raises(tl.UsageError, match="but got 7"):
        trainer.step(inputs, labels)
    with pytest.raises(ZeroDivisionError):
        trainer.fit((inputs, labels % 2), max_steps=5, callbacks=[At(2, lambda: 1 / 0)])

    class LocalError(Exception):
        """It cannot be pickled."""

    def fail():
        raise LocalError("no luck")

    with pytest.raises((LocalError, tl.TapeloomError), match="no luck"):
        trainer.fit((inputs, labels % 2), max_steps=5, callbacks=[At(3, fail)])
    (folder / f"file{world().rank}").touch()
    with pytest.raises(tl.FileError, match="file0"):
        trainer.fit((inputs, labels % 2), max_steps=5, checkpoints=folder / f"file{world().rank}")
    trainer.fit((inputs, labels % 2), max_steps=5)
    assert_same_everywhere(digest(trainer))


@check
def an_interrupt_while_waiting_reaches_every_rank(backend, folder):
    trainer = tl.Trainer(mlp(backend=backend), "mse", strategy="mpi")
    first = world().bcast(os.getpid())

    def interrupt_the_waiting_rank():
        time.sleep(0.5)
        os.kill(first, signal.SIGINT)
        time.sleep(0.1)

    with pytest.raises(tl.TapeloomError if world().rank else KeyboardInterrupt):
        trainer.fit(regression(), max_steps=9, callbacks=[At(2, interrupt_the_waiting_rank)])
    trainer.fit(regression(), max_steps=9)


@check
def ranks_share_the_fits_of_an_estimate(backend, folder):
    x = tl.Input("x", ("batch", 6))
    model = tl.Model(x, np.exp(tl.Parameter((), 0.0, name="a") * x), backend=backend)
    inputs = np.random.default_rng(0).standard_normal((5, 6))
    for rows in (5, 1):  # One row leaves the other ranks spare.
        given = model, "mse", (inputs[:rows], np.exp(inputs[:rows]) + 0.1)
        saving = {"strategy": "mpi", "checkpoints": Path(folder) / f"fits of {rows}"}
        shared, alone = (tl.tasks.estimate(*given, each=True, **k) for k in (saving, {}))
        np.testing.assert_array_equal(shared.covariance, alone.covariance)
        assert shared.converged.all()


@check
def only_rank_0_writes(backend, folder):
    trainer, mine = tl.Trainer(mlp(backend=backend), "mse", strategy="mpi"), f"run{world().rank}"
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        bar = tl.callbacks.ProgressBar()
        trainer.fit(regression(), max_epochs=2, checkpoints=folder / mine, callbacks=[bar])
    assert (folder / mine).exists() == bool(shown.getvalue()) == (world().rank == 0)


def streams_run(folder, steps, *, strategy="mpi", noise=0.0, callbacks=(), **options):
    """Train with carried state, which a checkpoint must hold for every rank's streams."""
    layers = tl.layers.GRU(4, noise=noise), tl.layers.Dropout(noise), tl.layers.Dense(2)
    trainer = tl.Trainer(chain(SEQUENCE, *layers, **options), "mse", strategy=strategy)
    data = tl.sources.Streams(normal(90, 3), normal(90, 2), streams=5, interval=4, shuffle=True)
    saving = {"checkpoints": folder, "save_every": 2} if folder else {}
    trainer.fit(data, max_steps=steps, callbacks=callbacks, **saving)
    return trainer


@check
def a_resume_is_exact(backend, folder):
    unbroken = streams_run(None, 12, noise=0.2, backend=backend)
    streams_run(folder, 7, noise=0.2, backend=backend)
    resumed = streams_run(folder, 12, noise=0.2, backend=backend)
    assert digest(resumed) == digest(unbroken)
    assert resumed.progress.history == unbroken.progress.history


@check
def a_run_moves_between_one_process_and_several(backend, folder):
    options = {"backend": backend, "dtype": "float64"}
    if world().rank == 0:
        streams_run(folder, 3, strategy=None, **options)
    with pytest.warns(tl.TapeloomWarning, match="ranks was 1"):
        streams_run(folder, 7, **options)
    if world().rank == 0:
        with pytest.warns(tl.TapeloomWarning, match="is now 1"):
            moved = streams_run(folder, 12, strategy=None, **options)
        unbroken = streams_run(None, 12, strategy=None, **options)
        assert_close(moved.model.parameters, unbroken.model.parameters)


def _resident_share(array):
    """Return the share of a memory map's pages that this process has touched."""
    regions = Path("/proc/self/smaps").read_text().split(f"{array.filename}\n")
    return int(regions[1].split("Rss:")[1].split()[0]) * 1024 / array.nbytes


@check
def each_rank_reads_only_its_share_of_a_memory_map(backend, folder):
    if not Path("/proc/self/smaps").exists():
        return
    path, rows, width = folder / f"rows{world().rank}", 24, 2**19
    with open(path, "wb") as file:
        file.truncate(rows * width * 4)
    inputs = np.memmap(path, "float32", "r", shape=(rows, width))
    inputs.base.madvise(mmap.MADV_RANDOM)
    trainer = tl.Trainer(
        chain(("batch", width), tl.layers.Dense(1), backend=backend), "mse", "sgd", strategy="mpi"
    )
    trainer.fit((inputs, normal(rows, 1)), batch_size=12, max_epochs=1)
    assert 1 / world().size <= _resident_share(inputs) < 1 / world().size + 0.15


@check
def ranks_share_the_cores(backend, folder):
    model = mlp(backend=backend)
    cores = model.backend.threads
    for _ in range(2):
        tl.Trainer(model, "mse", strategy="mpi")
        assert model.backend.threads == max(1, cores // world().size)


def run_checks(folder, *backends):
    warnings.simplefilter("error", tl.TapeloomWarning)
    faults = {}
    for backend in backends:
        for name, function in CHECKS.items():
            own = Path(folder, backend, name)
            own.mkdir(parents=True, exist_ok=True)
            try:
                function(backend, own)
                faults[f"{backend} {name}"] = ""
            except BaseException:
                faults[f"{backend} {name}"] = traceback.format_exc()
    Path(folder, f"{world().rank}.json").write_text(json.dumps(faults))


def train(folder, mishap=""):
    """Train to step 12, unless something befalls the last rank after step 7."""

    def give_up():
        raise RuntimeError("the last rank gave up")

    class Stuck(tl.Callback):
        def on_step(self, trainer, loss):
            if mishap == "stuck" and trainer.progress.steps == 7 and world().rank == 0:
                world().recv()

    mishaps = {
        "": lambda: None,
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "raise": give_up,
        "stuck": give_up,
    }
    if mishap == "outside":
        streams_run(folder, 6, backend="numpy")
        if world().rank == world().size - 1:
            raise RuntimeError("the last rank gave up")
        mishap = ""
    callbacks = [At(7, mishaps[mishap]), Stuck()]
    resumed = streams_run(folder, 12, backend="numpy", callbacks=callbacks)
    assert digest(resumed) == digest(streams_run(None, 12, backend="numpy"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
