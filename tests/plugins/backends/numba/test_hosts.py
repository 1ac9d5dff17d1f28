"""The Numba backend in host programs with small stacks, forks, no JIT and long lives."""

import gc
import os
import platform
import subprocess
import sys
import weakref

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from tapeloom_plugins.backends.numba.blocks import formulas, linking
from tapeloom_plugins.backends.numba.compiler import machine_code, planning
from tapeloom_plugins.backends.numba.nests import passes

START = """
import os, signal, threading, numpy as np, tapeloom as tl
def train(activation="tanh"):
    x, data = tl.Input("x", ("batch", "time", 3)), np.ones((16, 6, 3), "float32")
    y = tl.layers.Dense(3, activation)(tl.layers.LSTM(200)(x))
    tl.Trainer(tl.Model(x, y, backend="numba", threads=2), "mse").step(data, data)
    print("trained", flush=True)
"""
# On Arm, LLVM takes 510 KiB to compile any function for Numba, with or without Tapeloom.
SMALL_STACK = f"""
threading.stack_size({1024 if platform.machine() in ("aarch64", "arm64") else 128} * 1024)
threading.Thread(target=train).start()
"""
FORK = """
class Announcing(tl.activations.Tanh):
    def forward(self, xp, x):
        compiling.set()
        return xp.tanh(x)

compiling = threading.Event()
threading.Thread(target=train, args=[Announcing()]).start()
for _ in range(2):  # The first is likely to come amid imports.
    if not os.fork():
        signal.alarm(200)
        train("relu")
        os._exit(0)
    assert os.wait()[1] == 0
    assert compiling.wait(200)
"""


def output_of(code):
    result = subprocess.run([sys.executable, "-c", START + code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_threads_with_small_stacks_can_compile_and_train():
    assert output_of(SMALL_STACK) == "trained\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_forked_while_another_thread_prepares_kernels_can_train():
    assert output_of(FORK).count("trained") == 3


def test_without_the_jit_the_default_is_numpy(monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    with pytest.warns(tl.TapeloomWarning, match="NUMBA_DISABLE_JIT"):
        assert chain(("batch", 2), tl.layers.Dense(1)).backend.name == "numpy"
    with pytest.raises(tl.PluginError, match="NUMBA_DISABLE_JIT"):
        chain(("batch", 2), tl.layers.Dense(1), backend="numba")


@pytest.mark.parametrize("layer", [tl.layers.Dense, tl.layers.RNN])
def test_machine_code_lives_exactly_as_long_as_what_can_call_it(layer, monkeypatch):
    engines, create = weakref.WeakSet(), linking.binding.create_mcjit_compiler

    def noted(*arguments):
        engines.add(engine := create(*arguments))
        return engine

    def count_after_forgetting():
        formulas._addresses.clear()
        in_memory = machine_code.compile_loops, planning.plan, passes.compiled_passes
        for cache in (linking.machine_code, *in_memory):
            cache.cache_clear()
        gc.collect()
        return len(engines)

    def model(slope):
        activation = tl.activations.LeakyReLU(slope)
        return chain(("batch", "time", 3), layer(4, activation), backend="numba")

    x = normal(2, 5, 3)
    model(0.25).predict(x)  # Numba makes engines of its own at first.
    monkeypatch.setattr(linking.binding, "create_mcjit_compiler", noted)
    kept = model(0.123)
    expected = kept.predict(x)
    assert count_after_forgetting() > 0
    np.testing.assert_array_equal(kept.predict(x), expected)
    del kept
    assert count_after_forgetting() == 0
