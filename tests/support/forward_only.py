"""Cells, layers and losses that give only their forward pass."""

import attrs
import numpy as np

import tapeloom as tl


def sigmoid(xp, x):
    return 1 / (1 + xp.exp(-x))


def normalised(xp, x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / xp.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-3)


def uniform(*shape, bound=0.5):
    return tl.Parameter(shape, tl.initializers.Uniform(-bound, bound))


@attrs.frozen
class Minimal(tl.Cell):
    gates = 2
    recurrent_gates = 0

    def step(self, step):
        share = sigmoid(step.xp, step.gates[0])
        step.next[0] = step.previous[0] + share * (step.xp.tanh(step.gates[1]) - step.previous[0])


@attrs.frozen
class NormLSTM(tl.Cell):
    """Norms along the row, and a recurrent product that is kept apart."""

    gates = 4
    states = ("hidden", "cell")
    additive = False

    def step_parameters(self, features):
        own = {"gain": uniform(4, 1, self.units), "shift": uniform(self.units)}
        return super().step_parameters(features) | own

    def step(self, step):
        xp, weights = step.xp, step.parameters
        i, f, g, o = step.gates + normalised(xp, step.recurrent) * weights["gain"]
        cell = sigmoid(xp, f) * step.previous[1] + sigmoid(xp, i) * xp.tanh(g)
        step.next[1] = cell
        step.next[0] = sigmoid(xp, o) * xp.tanh(normalised(xp, cell) + weights["shift"])


@attrs.frozen
class Rotating(tl.Cell):
    """A complex diagonal recurrence, whose factors depend on parameters alone."""

    gates = 2
    recurrent_gates = 0
    states = ("real", "imaginary")

    def step_parameters(self, features):
        own = {"decay": uniform(self.units), "phase": uniform(self.units)}
        return super().step_parameters(features) | own

    def step(self, step):
        xp, weights, (real, imaginary) = step.xp, step.parameters, step.previous
        radius = xp.exp(-xp.exp(weights["decay"]))
        cosine, sine = radius * xp.cos(weights["phase"]), radius * xp.sin(weights["phase"])
        driven = xp.sqrt(1 - radius**2) * step.gates + weights["phase"]
        step.next[...] = driven + xp.stack(
            [cosine * real - sine * imaginary, sine * real + cosine * imaginary]
        )


@attrs.frozen
class Exponential(tl.Cell):
    """The sLSTM, with a running maximum."""

    gates = 4
    states = ("hidden", "cell", "normaliser", "peak")

    def step(self, step):
        xp, (_, cell, normaliser, peak), (i, f, z, o) = step.xp, step.previous, step.gates
        keep = xp.log(sigmoid(xp, f)) + peak
        peak = xp.maximum(keep, i)
        admit, keep = xp.exp(i - peak), xp.exp(keep - peak)
        cell, normaliser = keep * cell + admit * xp.tanh(z), keep * xp.abs(normaliser) + admit
        step.next[:] = sigmoid(xp, o) * cell / normaliser, cell, normaliser, peak


@attrs.frozen
class Deep(tl.Cell):
    """Three products in the middle of the step: of the input, in a chain, and head by head."""

    gates = 2
    recurrent_gates = 1

    def step_parameters(self, features):
        heads = 2 - self.units % 2
        return super().step_parameters(features) | {
            "skip": uniform(features, self.units),
            "down": uniform(3, self.units),
            "up": uniform(3, self.units),
            "heads": uniform(heads, self.units // heads, self.units // heads),
        }

    def step(self, step):
        xp, weights, hidden = step.xp, step.parameters, step.previous[0]
        reset = sigmoid(xp, step.gates[0])
        middle = xp.tanh((reset * hidden) @ weights["down"].T) @ xp.tanh(weights["up"])
        by_head = hidden.reshape(len(hidden), len(weights["heads"]), -1)
        mixed = xp.einsum("bhi,hij->bhj", by_head, weights["heads"]).reshape(hidden.shape)
        total = step.gates[1] + middle + mixed + step.input @ weights["skip"]
        step.next[0] = xp.tanh(total + step.input.mean(axis=1, keepdims=True))


@attrs.frozen
class InPlace(tl.Cell):
    """Written with views and `out=`; it rolls its state, swaps blocks and takes a softmax."""

    gates = 2
    states = ("hidden", "older")
    saved_blocks = 1

    def step(self, step):
        xp, (weights,), (hidden, older) = step.xp, step.saved, step.next
        step.gates[1] += step.parameters["weight_ih"][: self.units, 0]
        xp.exp(step.gates[0], out=weights)
        weights /= weights.sum(axis=1, keepdims=True)
        xp.tanh(step.gates[1], out=hidden)
        hidden *= xp.cumsum(weights, axis=1)
        hidden += 0.5 * xp.roll(step.previous[1], 1, axis=1)
        hidden[:, :1] = hidden.max(axis=1, keepdims=True) * 0.5
        older[...] = step.previous[0]


@attrs.frozen
class FastWeights(tl.Cell):
    """Linear attention: each row keeps a small matrix, and multiplies its query by that."""

    gates = 3
    recurrent_gates = 0
    states = ("hidden", "memory")

    def step(self, step):
        size = int(self.units**0.5)
        query, key, value = step.xp.tanh(step.gates[..., :size])
        memory = step.previous[1, :, : size * size].reshape(-1, size, size)
        memory = 0.5 * memory + key[:, :, None] @ value[:, None]
        step.next[...] = step.gates[:2]
        step.next[0, :, :size] = (query[:, None] @ memory)[:, 0]
        step.next[1, :, : size * size] = memory.reshape(-1, size * size)


CELLS = [Minimal, NormLSTM, Rotating, Exponential, Deep, InPlace, FastWeights]


@attrs.frozen
class Gated(tl.Layer):
    """An RMS norm, a product, and a gate on one half of the result by the other."""

    units: int

    def output(self, x):
        return x.with_shape(*x.shape[:-1], self.units)

    def parameters(self, x):
        features = x.shape[-1]
        return {"gain": uniform(features), "weight": uniform(2 * self.units, features)}

    def forward(self, call):
        xp, x, weights = call.xp, call.input, call.parameters
        scaled = x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * xp.exp(weights["gain"])
        value, gate = np.split(scaled @ weights["weight"].T, 2, axis=-1)
        call.output[...] = value * sigmoid(xp, gate)


@attrs.frozen
class Swish(tl.Layer):
    """Element-wise, with one parameter."""

    def parameters(self, x):
        return {"sharpness": tl.Parameter((), 0.7)}

    def forward(self, call):
        call.output[...] = call.input * sigmoid(call.xp, call.parameters["sharpness"] * call.input)


@attrs.frozen
class Attending(tl.Layer):
    """Causal attention, which mixes the steps of a sequence."""

    def forward(self, call):
        xp, x = call.xp, call.input
        steps = xp.arange(x.shape[1])
        scores = xp.where(steps[:, None] >= steps, x @ x.swapaxes(1, 2), -np.inf)
        weights = xp.exp(scores - scores.max(-1, keepdims=True))
        call.output[...] = weights / weights.sum(-1, keepdims=True) @ x


@attrs.frozen
class Noisy(tl.Layer):
    stochastic = True

    def forward(self, call):
        x = call.input
        noise = call.random.standard_normal(x.shape, dtype=x.dtype) if call.training else 0
        call.output[...] = x + noise * call.xp.exp(x / 4)


@attrs.frozen
class Softplus(tl.Activation):
    def forward(self, xp, x):
        return xp.log(1 + xp.exp(x))


@attrs.frozen
class LogCosh(tl.Loss):
    def measure(self, call, target, losses, weights):
        error = call.input - target
        losses[...] = call.xp.log((call.xp.exp(error) + call.xp.exp(-error)) / 2)


@attrs.frozen
class Focal(tl.Loss):
    def items(self, prediction, target):
        return prediction.shape[:-1]

    def measure(self, call, target, losses, weights):
        xp, logits = call.xp, call.input
        chosen = xp.take_along_axis(logits, target[..., None], axis=-1)[..., 0]
        logarithm = chosen - xp.log(xp.exp(logits).sum(-1))
        losses[...] = -((1 - xp.exp(logarithm)) ** 2) * logarithm
