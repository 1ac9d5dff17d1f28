"""The main rows in JAX: the whole step jitted, with buffers donated."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from own_cells import OWN_CELLS, OwnCell
from rows import Row


def _dense(weights: Any, name: str, x: Any, suffix: str = "") -> Any:
    return x @ weights[f"{name}.weight{suffix}"].T + weights[f"{name}.bias{suffix}"]


def _cell(kind: str, weights: Any, state: Any, projected: Any) -> Any:
    hidden, cell = state
    recurrent = _dense(weights, "l0", hidden, "_hh")
    if kind == "rnn":
        hidden = jax.nn.relu(projected + recurrent)
    elif kind == "lstm":
        admit, keep, candidate, emit = jnp.split(projected + recurrent, 4, axis=-1)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
    else:
        inputs, returns = jnp.split(projected, 3, axis=-1), jnp.split(recurrent, 3, axis=-1)
        reset, keep = (jax.nn.sigmoid(inputs[gate] + returns[gate]) for gate in (0, 1))
        hidden = keep * hidden + (1 - keep) * jnp.tanh(inputs[2] + reset * returns[2])
    return (hidden, cell), hidden


def _norm(x: Any, gain: Any, shift: Any) -> Any:
    scaled = jax.nn.standardize(x, epsilon=1e-5) * gain
    return scaled if shift is None else scaled + shift


_OPS = types.SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("tanh", "exp", "cos", "sin", "sqrt", "maximum")},
    sigmoid=jax.nn.sigmoid,
    log_sigmoid=jax.nn.log_sigmoid,
    join=lambda gates: jnp.concatenate(gates, -1),
    split=lambda x, count: jnp.split(x, count, -1),
    norm=_norm,
)


def _own_cell(own: OwnCell, weights: Any, parameters: Any, state: Any, projected: Any) -> Any:
    recurrent = (
        _OPS.split(_dense(weights, "l0", state[0], "_hh"), own.gates) if own.recurrent else ()
    )
    state = own.step(_OPS, parameters, _OPS.split(projected, own.gates), recurrent, state)
    return state, state[0]


def _block(weights: Any, index: int, x: Any) -> Any:
    x = (
        jax.lax.conv(x, weights[f"l{index}.weight"], (1, 1), "SAME")
        + weights[f"l{index}.bias"][:, None, None]
    )
    x = (x - x.mean((0, 2, 3), keepdims=True)) / jnp.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)
    x = (
        x * weights[f"norm{index}.weight"][:, None, None]
        + weights[f"norm{index}.bias"][:, None, None]
    )
    return jax.lax.reduce_window(
        jax.nn.relu(x), -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"
    )


def _loss(weights: Any, row: Row, x: Any, y: Any) -> Any:
    if row.recurrent:
        zeros = jnp.zeros((row.batch, row.sizes[0]))
        projected = _dense(weights, "l0", x.swapaxes(0, 1), "_ih")
        step, state = functools.partial(_cell, row.kind, weights), (zeros, zeros)
        if own := OWN_CELLS.get(row.kind):
            derived = own.derive(_OPS, {role: weights[f"l0.{role}"] for role in own.parameters})
            step, state = functools.partial(_own_cell, own, weights, derived), (zeros,) * own.states
        x, y = jax.lax.scan(step, state, projected)[1], y.T
    elif row.kind == "cnn":
        x = _block(weights, 1, _block(weights, 0, x)).reshape(row.batch, -1)
    else:
        for index in range(len(row.sizes) - 2):
            x = jax.nn.relu(_dense(weights, f"l{index}", x))
    return -jnp.take_along_axis(
        jax.nn.log_softmax(_dense(weights, "head", x)), y[..., None], -1
    ).mean()


def prepare(row: Row, weights: Any, threads: int) -> Callable[[Any], Any]:
    """Return a training step. JAX takes its thread count from the process's affinity."""

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, x: Any, y: Any) -> Any:
        weights, means, squares, count = state
        loss, gradients = jax.value_and_grad(_loss)(weights, row, x, y)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)
        size, root = 1e-3 / (1 - 0.9**count), jnp.sqrt(1 - 0.999**count)
        weights = jax.tree.map(
            lambda w, m, v: w - size * m / (jnp.sqrt(v) / root + 1e-8), weights, means, squares
        )
        return (weights, means, squares, count + 1), loss

    weights = {name: jnp.array(array) for name, array in weights.items() if "running" not in name}
    state = weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)), jnp.float32(1)

    def step(batch: Any) -> float:
        nonlocal state
        state, loss = update(state, batch["x"], batch["y"])
        return float(loss)

    return step
