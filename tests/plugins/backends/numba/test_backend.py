import concurrent.futures
import os
import subprocess
import sys
import textwrap
import threading
import warnings

import attrs
import numpy as np
import pytest
import threadpoolctl

import tapeloom as tl
from support import chain, normal
from tapeloom.extend import registry

pytest.importorskip("numba")


def run(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert result.returncode == 0, result.stderr
    return result


def trained(threads):
    layers = tl.layers.LSTM(20, bidirectional=True), tl.layers.Dense(5)
    model = chain(("batch", "time", 6), *layers, backend="numba", threads=threads)
    trainer = tl.Trainer(model, "cross_entropy")
    for step in range(5):
        trainer.step(normal(13, 9, 6, seed=step), np.arange(13 * 9).reshape(13, 9) % 5)
    return model.parameters.flat.tobytes()


def test_is_the_default():
    assert chain(("batch", 2), tl.layers.Dense(1)).backend.name == "numba"


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_results_repeat_bit_for_bit_even_when_runs_share_the_workers(eager_threads, threads):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert set(pool.map(trained, [threads] * 3)) == {trained(threads)}


def test_blas_threads_are_put_back(backend):
    with threadpoolctl.threadpool_limits(2):
        before = threadpoolctl.threadpool_info()
        model = chain(("batch", 2), tl.layers.Dense(1), backend=backend, threads=1)
        tl.Trainer(model, "mse").step(normal(3, 2), normal(3, 1))
        assert threadpoolctl.threadpool_info()[: len(before)] == before


def test_a_write_to_the_weights_shows_in_the_next_call():
    model = chain(("batch", "time", 3), tl.layers.RNN(4), backend="numba")
    model.predict(normal(5, 6, 3))
    model.parameters["l0.weight_hh"] *= -2
    expected = model.clone(backend="numpy").predict(normal(5, 6, 3))
    np.testing.assert_allclose(model.predict(normal(5, 6, 3)), expected, atol=1e-5)


@attrs.frozen
class Softsign(tl.Activation):
    scale: float = 2.0

    def forward(self, xp, x):
        return x / (self.scale + xp.abs(x))

    def slope(self, xp, x, y):
        return self.scale / (self.scale + xp.abs(x)) ** 2


@attrs.frozen
class Interpolated(tl.Activation):
    def forward(self, xp, x):
        return xp.interp(x, [-1, 1], [-1, 1])

    def slope(self, xp, x, y):
        return xp.abs(x) < 1


def test_a_third_party_activation_is_compiled_into_the_loop(monkeypatch):
    model = chain(("batch", "time", 3), tl.layers.LSTM(4, Softsign()), backend="numba")
    expected = model.clone(backend="numpy").predict(normal(2, 5, 3))
    monkeypatch.delattr(registry.find("drivers", "bptt"), "prepare")
    np.testing.assert_allclose(model.predict(normal(2, 5, 3)), expected, atol=1e-6)


@attrs.frozen
class Unhashable(tl.Activation):
    factors: list[float]

    def forward(self, xp, x):
        return self.factors[0] * x

    def slope(self, xp, x, y):
        return self.factors[0]


@attrs.frozen
class AlwaysEqual(Unhashable):
    factors: list[float] = attrs.field(eq=False)


@pytest.mark.parametrize("kind", [Unhashable, AlwaysEqual])
def test_each_third_party_activation_is_compiled_with_its_own_settings(kind):
    for factor in (2.0, 3.0):
        for layer in (tl.layers.Dense(4, kind([factor])), tl.layers.RNN(4, kind([factor]))):
            model = chain(("batch", "time", 3), layer, backend="numba")
            expected = model.clone(backend="numpy").predict(normal(2, 2, 3))
            np.testing.assert_allclose(model.predict(normal(2, 2, 3)), expected, atol=1e-5)


def test_one_that_cannot_be_compiled_falls_back_and_says_so_once(monkeypatch):
    monkeypatch.setattr("tapeloom_plugins.backends.numpy.notice._told", set())
    model = chain(("batch", "time", 3), tl.layers.RNN(4, Interpolated()), backend="numba")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [model.predict(normal(2, time, 3)) for time in (5, 6)]
    *causes, effect = (str(warning.message) for warning in caught)
    assert effect.startswith("l0 (RNN) runs on NumPy")
    assert causes == [
        "The activation Interpolated runs on NumPy, which is slower, "
        "because numpy.interp cannot be compiled."
    ]
    np.testing.assert_array_equal(results[0], model.clone(backend="numpy").predict(normal(2, 5, 3)))


PREDICT = """
    import logging, numpy as np, tapeloom as tl
    logging.basicConfig(level="INFO")
    x = tl.Input("x", ("batch", 2))
    print(tl.Model(x, tl.layers.Activation("relu")(x), backend="numba").predict(np.ones((1, 2))))
"""


def zero_machine_code(data):
    return data[: len(data) // 4] + bytes(len(data) // 4) + data[len(data) // 4 * 2 :]


def test_only_compiling_gives_a_notice_and_a_damaged_cache_is_rebuilt(tmp_path):
    assert "Compiling" in run(PREDICT, NUMBA_CACHE_DIR=str(tmp_path)).stderr
    damages = {
        "threads.run*.nbc": zero_machine_code,
        "rows._each_row*.nbi": lambda data: data[:40],
        "rows._each_row*.nbc": lambda data: data[:-1],
        "formulas/*": zero_machine_code,
    }
    damaged = {}
    for pattern, damage in damages.items():
        path = max(tmp_path.rglob(pattern))
        path.write_bytes(damaged.setdefault(path, damage(path.read_bytes())))
    first, second = (run(PREDICT, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert first.stdout == second.stdout == "[[1. 1.]]\n"
    assert "Compiling" in first.stderr and second.stderr == ""
    assert all(path.read_bytes() != data for path, data in damaged.items())


def test_runs_where_no_cache_can_be_written():
    read_only = """
    import tempfile
    def refuse(*arguments, **options):
        raise PermissionError("read-only")
    tempfile.TemporaryFile = refuse  # How Numba tries each folder.
    """
    assert run(read_only + PREDICT).stdout == "[[1. 1.]]\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_threads_work_in_a_forked_child():
    run("""
    import os, numpy as np, tapeloom as tl
    x = tl.Input("x", ("batch", 512))
    model = tl.Model(x, tl.layers.Dense(512)(x), backend="numba", threads=2)
    expected = model.predict(np.ones((128, 512)))
    if not os.fork():
        os._exit(int((model.predict(np.ones((128, 512))) != expected).any()))
    assert os.wait()[1] == 0
    """)


def test_ctrl_c_while_a_helper_starts_leaves_its_mailbox_only_one(monkeypatch):
    from tapeloom_plugins.backends.numba.blocks import threads

    numbers = []

    def start(thread):
        numbers.append(thread._args[0])
        if len(numbers) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(threads, "_alarms", [])
    monkeypatch.setattr(threads, "_asleep", set())
    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        threads.wake(3)
    threads.wake(3)
    assert numbers == [1, 2]


def test_the_interpreter_exits_while_helpers_work():
    run("""
    import threading, numpy as np, tapeloom as tl
    x = tl.Input("x", ("batch", 512))
    model = tl.Model(x, tl.layers.Dense(512)(x), backend="numba", threads=3)
    working = threading.Event()
    def work():
        while True:
            model.predict(np.ones((128, 512)))
            working.set()
    threading.Thread(target=work, daemon=True).start()
    assert working.wait(300)
    """)


@attrs.frozen
class Scale(tl.Layer):
    factor: float = 2.0

    def forward(self, call):
        call.xp.multiply(call.input, self.factor, out=call.output)

    def backward(self, call):
        call.xp.multiply(call.output_gradient, self.factor, out=call.input_gradient)


def test_a_plugins_kernel_runs_both_ways_unless_it_declines(register):
    def kernel(site, threads):  # It is wrong on purpose, to show where it ran.
        return Scale(5.0 * threads) if site.inputs[0].shape[0] > 1 else None

    register(layers={"Dense": Scale}, kernels={"Dense": kernel})
    model = chain(("batch", 2), Scale(), backend="numba", threads=1)
    assert model.predict(np.ones((1, 2))).tolist() == [[2, 2]]
    tape = model.tape(tuned=True)
    assert (tape.forward(np.ones((3, 2))) == 5).all()
    assert (tape.backward(np.ones((3, 2))).inputs["x"] == 5).all()
    ours = chain(("batch", 2), getattr(tl.layers, "tapeloom:Dense")(2), backend="numba")
    expected = ours.clone(backend="numpy").predict(normal(3, 2))
    np.testing.assert_allclose(ours.predict(normal(3, 2)), expected, atol=1e-6)


@pytest.mark.parametrize("registered", [False, True])
def test_a_subclass_runs_its_own_code(register, registered):
    class Dense(tl.layers.Dense):
        def prepare(self, call):
            return lambda: call.output.fill(7), lambda: None

    if registered:
        register(layers={"Dense": Dense})
    assert (chain(("batch", 2), Dense(3), backend="numba").predict(normal(4, 2)) == 7).all()


def test_a_kernel_that_is_no_layer_is_an_error(register):
    register(layers={"Scale": Scale}, kernels={"Scale": lambda site, threads: print})
    with pytest.raises(tl.PluginError, match=r"tapeloom_kernels to return a tl\.Layer or None"):
        chain(("batch", 2), Scale(), backend="numba").predict(normal(1, 2))


def test_training_built_ins_loads_no_third_party():
    run("""
    import numpy as np, tapeloom as tl
    from tapeloom.extend import registry
    x = tl.Input("x", ("batch", 2))
    y = tl.layers.Dense(2)(tl.layers.Dropout(0.1)(x))
    trainer = tl.Trainer(tl.Model(x, y, backend="numba"), "mse", metrics=["mae"])
    trainer.fit((np.ones((4, 2)), np.ones((4, 2))), max_steps=1)
    assert registry._installed is None
    """)


def test_an_activation_is_traced_once_and_equal_ones_share_code(monkeypatch):
    from tapeloom_plugins.backends.numba.blocks import formulas
    from tapeloom_plugins.backends.numba.kernels.base import activation_formula

    def code(activation):
        return formulas.compiled(activation_formula, activation, True)

    class Opaque(Softsign):
        def __init__(self, factor):
            vars(self)["factor"] = np.array(factor, np.float32)[()]

        def forward(self, xp, x):
            return x * float(self.factor)

        slope = Interpolated.slope

    assert code(Opaque(2)) == code(Opaque(2)) != code(Opaque(3))
    own = Softsign(3.0), Unhashable([4.0])
    addresses = [code(activation) for activation in own]
    assert [code(Softsign(3.0)), code(Unhashable([4.0]))] == addresses
    monkeypatch.delattr(formulas, "_trace")
    assert [code(activation) for activation in own] == addresses


class Averaged(tl.Cell):
    def step(self, step):
        step.next[0] = np.tanh(step.gates[0]) / step.gates.shape[1]


@pytest.mark.parametrize(("cell", "plans"), [(tl.layers.GRU(19), 1), (Averaged(19), 3)])
def test_a_cell_is_compiled_again_only_if_it_follows_the_batch(cell, plans, monkeypatch):
    from tapeloom_plugins.backends.numba.kernels import cells

    made, plan = [], cells.plan
    monkeypatch.setattr(cells, "plan", lambda *given: made.append(given) or plan(*given))
    model = chain(("batch", "time", 3), cell, backend="numba")
    for batch in (2, 19, 70):
        x = normal(batch, 4, 3)
        expected = model.clone(backend="numpy").predict(x)
        np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)
    assert len(made) == plans
