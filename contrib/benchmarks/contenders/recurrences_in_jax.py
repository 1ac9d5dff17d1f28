"""The models of `contrib/examples/recurrences` in JAX, each for one series and then vmapped.

Whatever does not depend on the state is computed outside the loop. Sequences lie on the device
with time first, and a single series has no batch axis, so that its state is scalars.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import scan, stop_gradient

_CONSTANT_OVER_TIME = {"basin", "first", "lengths", "start", "memory"}


def _dense(p, name, x):
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def _squares(found, target):
    return jnp.mean((found - target) ** 2)


def _garch(p, returns):
    def step(variance, drive):
        return drive + p["beta"] * variance, variance

    shocks = (returns - p["mu"]) ** 2
    start = p["omega"] + (p["alpha"] + p["beta"]) * shocks.mean()
    variances = scan(step, start, p["omega"] + p["alpha"] * shocks)[1]
    return jnp.mean(jnp.log(2 * np.pi * variances) + shocks / variances) / 2


def _holt_winters(p, series, target):
    def step(state, y):
        level, trend, seasons = state
        forecast = level + trend + seasons[0]
        error = y - forecast
        seasons = jnp.append(seasons[1:], seasons[0] + p["gamma"] * error)
        level, trend = level + trend + p["alpha"] * error, trend + p["alpha"] * p["beta"] * error
        return (level, trend, seasons), forecast

    start = series[0], jnp.zeros_like(series[0]), p["seasons"]
    return _squares(scan(step, start, series)[1], target)


def _gr4j(p, rain, evaporation, target):
    x1, x2, x3, x4 = (p[f"x{number}"] for number in "1234")
    t = jnp.arange(9) / x4
    uh1 = jnp.diff(jnp.minimum(t[:5], 1) ** 2.5)
    uh2 = jnp.diff(jnp.where(t < 1, t**2.5 / 2, 1 - jnp.maximum(2 - t, 0) ** 2.5 / 2))

    def step(state, now):
        (s, r, q9, q1), (pn, wet, dry) = state, now
        ps = x1 * (1 - (s / x1) ** 2) * wet / (1 + s / x1 * wet)
        s = s + ps - s * (2 - s / x1) * dry / (1 + (1 - s / x1) * dry)
        kept = s * (1 + (4 / 9 * s / x1) ** 4) ** -0.25
        pr = s - kept + pn - ps
        q9, q1 = jnp.append(q9[1:], 0) + 0.9 * pr * uh1, jnp.append(q1[1:], 0) + 0.1 * pr * uh2
        exchange = x2 * (r / x3) ** 3.5
        r = jnp.maximum(r + q9[0] + exchange, 0)
        left = r * (1 + (r / x3) ** 4) ** -0.25
        return (kept, left, q9, q1), r - left + jnp.maximum(q1[0] + exchange, 0)

    pn, en = jnp.maximum(rain - evaporation, 0), jnp.maximum(evaporation - rain, 0)
    start = 0.6 * x1, 0.7 * x3, jnp.zeros(4), jnp.zeros(8)
    return _squares(scan(step, start, (pn, jnp.tanh(pn / x1), jnp.tanh(en / x1)))[1], target)


def _hbv(p, rain, warmth, evaporation, basin, target):
    low = jnp.array([-2.5, 0.5, 0, 0, 50, 1, 0.2, 0, 0, 0.05, 0.01, 0.001])
    high = jnp.array([2.5, 10, 0.1, 0.2, 500, 6, 1, 5, 20, 0.9, 0.5, 0.2])
    shares = jax.nn.sigmoid(_dense(p, "shares", jnp.tanh(_dense(p, "hidden", basin))))
    tt, cfmax, cfr, cwh, fc, beta, lp, perc, uzl, k0, k1, k2 = low + (high - low) * shares

    def step(state, now):
        (snow, water, soil, upper, lower), (snowfall, rainfall, thaw, frost, e) = state, now
        melt, frozen = jnp.minimum(thaw, snow + snowfall), jnp.minimum(frost, water)
        snow, water = snow + snowfall - melt + frozen, water + melt - frozen
        drained = jnp.maximum(water - cwh * snow, 0)
        recharge = (rainfall + drained) * jnp.minimum(soil / fc, 1) ** beta
        soil = soil + rainfall + drained - recharge
        excess = jnp.maximum(soil - fc, 0)
        soil = soil - excess - e * jnp.minimum(soil / (lp * fc), 1)
        percolation = jnp.minimum(upper + recharge + excess, perc)
        upper, lower = upper + recharge + excess - percolation, lower + percolation
        q0 = k0 * jnp.maximum(upper - uzl, 0)
        q1, q2 = k1 * (upper - q0), k2 * lower
        return (snow, water - drained, soil, upper - q0 - q1, lower - q2), q0 + q1 + q2

    snowfall = jnp.where(warmth < tt, rain, 0)
    thaw, frost = cfmax * jnp.maximum(warmth - tt, 0), cfr * cfmax * jnp.maximum(tt - warmth, 0)
    weather = snowfall, rain - snowfall, thaw, frost, evaporation
    return _squares(scan(step, (0.0, 0.0, fc / 2, 1.0, 10.0), weather)[1], target)


def _kalman(p, observations):
    a, h = p["transition"], p["sensing"]
    q, r = (jnp.diag(jnp.exp(p[f"log_{kind}_noise"])) for kind in ("process", "sensor"))

    def step(state, now):
        (x, cov), (y, seen) = state, now
        x, cov = a @ x, a @ cov @ a.T + q
        error, cross = y - h @ x, h @ cov
        root = jnp.linalg.cholesky(cross @ h.T + r)
        white = jax.scipy.linalg.solve_triangular(root, jnp.c_[error, cross], lower=True)
        error, cross = white[:, 0], white[:, 1:]
        surprise = (error @ error + len(y) * np.log(2 * np.pi)) / 2 + jnp.log(jnp.diag(root)).sum()
        return (x + seen * (error @ cross), cov - seen * (cross.T @ cross)), seen * surprise

    sequences = jnp.nan_to_num(observations), ~jnp.isnan(observations).any(1)
    return scan(step, (jnp.zeros(len(a)), jnp.eye(len(a))), sequences)[1].mean()


def _fsrs(p, first, grades, days, lengths):
    w = list(p["w"])
    factor, easiest = 0.9 ** (-1 / w[20]) - 1, w[4] - jnp.exp(3 * w[5]) + 1

    def step(state, now):
        (s, d), (g, t, bonus, boost) = state, now
        r = (1 + factor * t / s) ** -w[20]
        recalled = s * (1 + (11 - d) * s ** -w[9] * jnp.expm1(w[10] * (1 - r)) * bonus)
        lapsed = w[11] * d ** -w[12] * ((s + 1) ** w[13] - 1) * jnp.exp(w[14] * (1 - r))
        lapsed, growth = jnp.minimum(lapsed, s / jnp.exp(w[17] * w[18])), boost * s ** -w[19]
        same_day = s * jnp.where(g > 2, jnp.maximum(growth, 1), growth)
        s = jnp.where(t < 1, same_day, jnp.where(g > 1, recalled, lapsed))
        d = w[7] * easiest + (1 - w[7]) * (d - w[6] * (g - 3) * (10 - d) / 9)
        return (jnp.maximum(s, 0.001), jnp.clip(d, 1, 10)), r

    bonuses = jnp.exp(w[8]) * jnp.where(grades == 2, w[15], jnp.where(grades == 4, w[16], 1))
    start = p["w"][first - 1], jnp.clip(w[4] - jnp.exp(w[5] * (first - 1)) + 1, 1, 10)
    r = scan(step, start, (grades, days, bonuses, jnp.exp(w[17] * (grades - 3 + w[18]))))[1]
    scored = (days >= 1) & (jnp.arange(len(days)) < lengths)
    return -jnp.log(jnp.where(scored, jnp.where(grades > 1, r, 1 - r), 1)).sum()


def _neural_ode(p, start, forces, target, dt=0.1):
    weight = p["part.hidden.weight"]

    def step(y, drive):
        def f(y):
            return _dense(p, "part.slope", jnp.tanh(weight[:, :2] @ y + drive))

        k1 = f(y)
        k2 = f(y + dt / 2 * k1)
        k3 = f(y + dt / 2 * k2)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + f(y + dt * k3))
        return y, y

    drives = forces * weight[:, 2] + p["part.hidden.bias"]
    return _squares(scan(step, start, drives)[1], target)


def _biquads(p, sound, target):
    sections = [(*b, *a) for b, a in zip(p["b"], p["a"], strict=True)]

    def step(delays, x):
        following = []
        for (z1, z2), (b0, b1, b2, a1, a2) in zip(delays, sections, strict=True):
            y = b0 * x + z1
            following.append((b1 * x - a1 * y + z2, b2 * x - a2 * y))
            x = y
        return following, x

    return _squares(scan(step, [(0.0, 0.0)] * len(sections), sound)[1], target)


@jax.custom_jvp
def _spike(u):
    return (u > 0).astype(u.dtype)


_spike.defjvps(lambda tangent, _, u: tangent / (1 + 10 * abs(u)) ** 2)


def _spiking(p, events, target):
    def step(potential, current):
        potential = p["decay"] * potential + current
        fired = _spike(potential - 1)
        return potential * (1 - stop_gradient(fired)), fired

    spikes = scan(step, jnp.zeros_like(p["decay"]), _dense(p, "synapses", events))[1]
    return _squares(_dense(p, "readout", spikes), target)


def _lru(p, x, target):
    eigenvalues = jnp.exp(-jnp.exp(p["log_decay"]) + 1j * jnp.exp(p["log_phase"]))
    gamma = jnp.sqrt(1 - abs(eigenvalues) ** 2)

    def step(h, drive):
        return (eigenvalues * h + drive,) * 2

    drives = jax.lax.complex(x @ (gamma * p["b_real"]), x @ (gamma * p["b_imag"]))
    h = scan(step, jnp.zeros_like(eigenvalues), drives)[1]
    return _squares(h.real @ p["c_real"] - h.imag @ p["c_imag"], target)


def _mamba(p, x, target):
    a, deltas = -jnp.exp(p["log_a"]), jax.nn.softplus(_dense(p, "delta", x) - 3)

    def step(h, now):
        drive, delta, b, c = now
        h = jnp.exp(delta[:, None] * a) * h + jnp.outer(drive, b)
        return h, h @ c

    y = scan(step, jnp.zeros_like(a), (deltas * x, deltas, _dense(p, "b", x), _dense(p, "c", x)))[1]
    return _squares(y + p["d"] * x, target)


def _deltanet(p, x, target):
    def step(memory, now):
        q, k, v, beta = now
        memory = memory + jnp.outer(beta * (v - memory @ k), k)
        return memory, memory @ q

    q, k, v, beta = (_dense(p, name, x) for name in ("q", "k", "v", "beta"))
    sequences = q, k / jnp.linalg.norm(k, axis=-1, keepdims=True), v, jax.nn.sigmoid(beta)
    return _squares(scan(step, jnp.zeros((x.shape[1],) * 2), sequences)[1], target)


def _decoder(p, memory, words, target):
    units = memory.shape[1]
    recurrent, inward = jnp.split(p["decoder.mix.weight"], [2 * units], 1)

    def step(state, drive):
        h = jnp.tanh(recurrent @ state + drive)
        return (jnp.append(h, jax.nn.softmax(memory @ h / units**0.5) @ memory),) * 2

    drives = p["embedding.weight"][words] @ inward.T + p["decoder.mix.bias"]
    logits = _dense(p, "head", scan(step, jnp.zeros(2 * units), drives)[1])
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), target[:, None], 1).mean()


def _ctc(p, x, target, never=-1e30):
    classes = jnp.zeros(2 * len(target) + 1, int).at[1::2].set(target)
    skips = jnp.where(classes != jnp.roll(classes, 2), 0, never)

    def step(reached, emitted):
        earlier = jnp.pad(reached, (2, 0), constant_values=never)
        moved = jnp.logaddexp(earlier[1:-1], earlier[:-2] + skips)
        return jnp.logaddexp(reached, moved) + emitted, None

    emissions = jax.nn.log_softmax(_dense(p, "head", x))[:, classes]
    reached = scan(step, jnp.full(len(classes), never).at[0].set(0), emissions)[0]
    return -jnp.logaddexp(reached[-1], reached[-2])


def _crf(p, x, target):
    scores, moves = _dense(p, "head", x), p["crf.transitions"]

    def step(reached, now):
        return jax.nn.logsumexp(reached[:, None] + moves[:-1, :-1], 0) + now, None

    reached = scan(step, moves[-1, :-1] + scores[0], scores[1:])[0]
    path = jnp.pad(target, 1, constant_values=-1)
    taken = jnp.take_along_axis(scores, target[:, None], 1).sum() + moves[path[:-1], path[1:]].sum()
    return (jax.nn.logsumexp(reached + moves[:-1, -1]) - taken) / len(x)


def prepare(model: str, dtype: str, weights: Any, inputs: Any, target: Any) -> Callable[[], Any]:
    """Return a call that gives the loss and its gradients. It sets JAX's precision to `dtype`."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    of_series = globals()[f"_{model}"]
    data = inputs if target is None else inputs | {"target": target}
    axes = {name: int(name not in _CONSTANT_OVER_TIME) for name in data}
    is_single = all(len(x) == 1 for x in data.values())
    data = {name: x[0] if is_single else x.swapaxes(0, axes[name]) for name, x in data.items()}

    def loss(p, data):
        if is_single:
            return of_series(p, **data)
        return jax.vmap(lambda row: of_series(p, **row), [axes])(data).mean()

    compiled, arguments = jax.jit(jax.value_and_grad(loss)), jax.device_put((weights, data))
    return lambda: jax.block_until_ready(compiled(*arguments))
