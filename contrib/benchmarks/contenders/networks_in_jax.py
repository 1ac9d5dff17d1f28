"""The untuned rows in JAX and Optax: a whole step or epoch jitted, with buffers donated."""

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import networks
import numpy as np
import optax
from untuned_rows import EPOCHS, RATE, TRAINED_ROWS, Row

jax.config.update("jax_cpu_enable_async_dispatch", False)  # It only slows small steps.


def _gates(kind: str, state: Any, inward: Any, recurrent: Any) -> Any:
    sigmoid = jax.nn.sigmoid
    if kind == "RNN":
        return (jnp.tanh(inward + recurrent),)
    if kind == "LSTM":
        admit, keep, candidate, emit = jnp.split(inward + recurrent, 4, -1)
        memory = sigmoid(keep) * state[1] + sigmoid(admit) * jnp.tanh(candidate)
        return sigmoid(emit) * jnp.tanh(memory), memory
    inward, recurrent = jnp.split(inward, 3, -1), jnp.split(recurrent, 3, -1)
    reset, keep = (sigmoid(inward[gate] + recurrent[gate]) for gate in (0, 1))
    return (keep * state[0] + (1 - keep) * jnp.tanh(inward[2] + reset * recurrent[2]),)


class _Layers(networks.Layers):
    """Its matrices are transposed beforehand, to (inputs, outputs)."""

    key: Any

    def apply(self, function: str, x: Any) -> Any:
        return jax.nn.gelu(x, False) if function == "gelu" else getattr(jax.nn, function)(x)

    def dense(self, x: Any, units: int, activation: str = "") -> Any:
        weight, bias = self.next_weights()
        return self.apply(activation, x @ weight + bias) if activation else x @ weight + bias

    def dropout(self, x: Any) -> Any:
        if not self.rate:
            return x
        self.key, key = jax.random.split(self.key)
        return jnp.where(jax.random.bernoulli(key, 1 - self.rate, x.shape), x / (1 - self.rate), 0)

    def cell(self, x: Any, kind: str, units: int) -> Any:
        inward, recurrent, inward_bias, bias = self.next_weights(*networks.CELL_ROLES)

        def step(state: Any, projected: Any) -> Any:
            product = state[0] @ recurrent
            state = _gates(kind, state, projected, product + bias if kind == "GRU" else product)
            return state, state[0]

        projected = x @ inward + (inward_bias if kind == "GRU" else inward_bias + bias)
        start = (jnp.zeros((x.shape[1], units), x.dtype),) * (1 + (kind == "LSTM"))
        return jax.lax.scan(step, start, projected)[1]

    def chained(self, x: Any) -> Any:
        return x, *self.next_weights("transitions")

    def embedding(self, x: Any, vocabulary: int, width: int) -> Any:
        return self.next_weights("weight")[0][x]

    def positioned(self, x: Any) -> Any:
        return x + self.next_weights("weight")[0]

    def norm(self, x: Any) -> Any:
        gain, shift = self.next_weights()
        return jax.nn.standardize(x, epsilon=1e-5) * gain + shift

    def attention(self, x: Any, heads: int, causal: bool) -> Any:
        inward, inward_bias, outward, bias = self.next_weights(*networks.ATTENTION_ROLES)
        parts = jnp.split((x @ inward + inward_bias).reshape(*x.shape[:2], 3 * heads, -1), 3, 2)
        return (
            jax.nn.dot_product_attention(*parts, is_causal=causal).reshape(x.shape) @ outward + bias
        )

    def swapped(self, x: Any) -> Any:
        return x  # Channels stay last.

    def causal(self, x: Any, channels: int, taps: int = 1, dilation: int = 1) -> Any:
        """As one product, which trains faster than XLA's convolution."""
        (weight, bias), time = self.next_weights(), x.shape[1]
        padded = jnp.pad(x, ((0, 0), ((taps - 1) * dilation, 0), (0, 0)))
        shifted = [padded[:, tap * dilation : tap * dilation + time] for tap in range(taps)]
        return jnp.concatenate(shifted, -1) @ weight.reshape(-1, channels) + bias

    def halves(self, x: Any) -> Any:
        return jnp.split(x, 2, -1)


def _ctc(logits: Any, labels: Any) -> Any:
    logits, labels = logits.swapaxes(0, 1), labels.T
    return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, 0.0 * labels).mean()


def _crf(outputs: Any, tags: Any) -> Any:
    """The forward algorithm, in logarithms."""
    scores, transitions = outputs
    first, moves, last = transitions[-1, :-1], transitions[:-1, :-1], transitions[:-1, -1]

    def extend(paths: Any, now: Any) -> Any:
        return jax.nn.logsumexp(paths[..., None] + moves, 1) + now, None

    paths, _ = jax.lax.scan(extend, first + scores[0], scores[1:])
    taken = first[tags[0]], moves[tags[:-1], tags[1:]], last[tags[-1]]
    target = jnp.take_along_axis(scores, tags[..., None], 2).sum() + sum(map(jnp.sum, taken))
    return (jax.nn.logsumexp(paths + last, 1).sum() - target) / tags.size


_LOSSES = {
    "cross_entropy": lambda *pair: optax.softmax_cross_entropy_with_integer_labels(*pair).mean(),
    "mse": lambda prediction, y: jnp.square(prediction - y).mean(),
    "ctc": _ctc,
    "crf": _crf,
}


def _optimizer(name: str) -> Any:
    if "groups" in name:
        rates = optax.cosine_decay_schedule(RATE, 10**6)
        rule = optax.adamw(rates, mask=lambda weights: {k: w.ndim > 1 for k, w in weights.items()})
        return optax.chain(optax.clip_by_global_norm(0.5), rule)
    others = {
        "SGD with momentum": functools.partial(optax.sgd, momentum=0.9),
        "Prodigy": optax.contrib.prodigy,
        "ScheduleFreeAdamW": optax.contrib.schedule_free_adamw,
    }
    return (others.get(name) or getattr(optax, name.lower()))(RATE)


def _laid_out(row: Row, name: str, array: np.ndarray) -> Any:
    """Transpose the weights of products. Tables of embeddings and positions come first."""
    tables = ("l0.", "l1.")[: bool(row.vocabulary) + (row.network is networks.gpt)]
    return jnp.array(array if name.startswith(tables) or "transitions" in name else array.T)


def prepare(row: Row, weights: Any, threads: int) -> Callable[[Any], Any]:
    """Return a function that does the row's job once. JAX's threads follow from the affinity."""
    jax.config.update("jax_enable_x64", row.dtype == "float64")
    optimizer, random = _optimizer(row.optimizer), np.random.default_rng(0)
    weights = {name: _laid_out(row, name, array) for name, array in weights.items()}
    # Copied, since one buffer cannot be donated twice.
    state = jax.tree.map(jnp.array, (weights, optimizer.init(weights), 0))

    def score(weights: Any, count: Any, x: Any, y: Any) -> Any:
        layers = _Layers(weights, row.dropout)
        layers.key = jax.random.key(count) if row.dropout else None
        prediction = row.network(layers, x, *row.sizes)
        return _LOSSES[row.loss_name](prediction, y), prediction

    def update(state: Any, x: Any, y: Any) -> Any:
        weights, moments, count = state
        (loss, _), gradients = jax.value_and_grad(score, has_aux=True)(weights, count, x, y)
        changes, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, changes), moments, count + 1), loss

    def updates(state: Any, x: Any, y: Any, batches: Any) -> Any:
        def on_rows(state: Any, rows: Any) -> Any:
            return update(state, *(a[:, rows] if row.time_first else a[rows] for a in (x, y)))

        state, losses = jax.lax.scan(on_rows, state, batches)
        return state, losses.mean()

    compiled = jax.jit(update if row.job == "step" else updates, donate_argnums=0)

    def step(*arrays: Any) -> float:
        nonlocal state
        state, loss = compiled(state, *arrays)
        return float(loss)

    def epoch(x: Any, y: Any, rows: int = row.shape[0]) -> float:
        return step(x, y, random.permutation(rows).reshape(-1, row.batch))

    @jax.jit
    def validate(weights: Any, x: Any, y: Any) -> Any:
        loss, logits = score(weights, 0, x[TRAINED_ROWS:], y[TRAINED_ROWS:])
        return loss, (logits.argmax(1) == y[TRAINED_ROWS:]).mean()

    def run(x: Any, y: Any) -> float:
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(EPOCHS):
                epoch(x, y, TRAINED_ROWS)
                figures = validate(state[0], x, y)
                with open(os.path.join(folder, "latest.npz"), "wb") as file:
                    np.savez(file, *jax.tree.leaves(state), *figures)
                    file.flush()
                    os.fsync(file.fileno())  # As Tapeloom does.
        return float(figures[0])

    def converted(array: np.ndarray) -> Any:
        return jnp.asarray(array.swapaxes(0, 1) if row.time_first else array)

    return networks.on_converted({"step": step, "epoch": epoch, "run": run}[row.job], converted)
