"""A short run that uses every kind of state, and ways to take files apart."""

import struct
import zlib

import msgpack
import numpy as np

import tapeloom as tl
from support import chain, normal
from tapeloom.extend import take_snapshot

DATA = normal(12, 3), normal(12, 2, seed=1)
RICH_STEPS = 12


def small_trainer(optimizer="adam", *, seed=0, units=4, **options):
    layers = tl.layers.Dense(units, "tanh"), tl.layers.Dense(2)
    model = chain(("batch", 3), *layers, seed=seed, backend="numpy")
    return tl.Trainer(model, "mse", optimizer, **options)


def small_fit(trainer, folder, steps, data=DATA, **options):
    """Train to this total of steps, three to an epoch."""
    trainer.fit(data, max_steps=steps, checkpoints=folder, **{"batch_size": 4, **options})
    return trainer


class Wanderer(tl.Callback):
    """A user's callback with a generator of its own, which changes the rate as it goes."""

    def __init__(self):
        self.random, self.losses = np.random.default_rng(5), []

    def state(self):
        return {"random": self.random.bit_generator.state, "losses": list(self.losses)}

    def restore(self, state):
        self.random.bit_generator.state, self.losses = state["random"], state["losses"]

    def on_step(self, trainer, loss):
        self.losses.append(loss)
        trainer.groups["default"].lr = 0.02 + 0.05 * self.random.random()


def rich_trainer(backend="numpy"):
    layers = tl.layers.LSTM(4, noise=0.05), tl.layers.Dropout(0.2), tl.layers.Dense(2)
    return tl.Trainer(
        chain(("batch", "time", 3), *layers, seed=3, backend=backend, threads=1),
        "mse",
        tl.optimizers.Adam(lr=0.05),
        plan=tl.Plan(groups={"l2": {"lr": 0.3}}),
        schedule=tl.schedules.ReduceOnPlateau(patience=0),
        clip_norm=1.0,
        accumulate=2,
    )


def rich_fit(trainer, steps, *, carried=True, callbacks=(), **options):
    """Train on streams with carried state, or else on shuffled rows."""
    if carried:
        data = tl.sources.Streams(
            normal(37, 3), normal(37, 2, seed=1), streams=2, interval=4, shuffle=True
        )
    else:
        data = normal(9, 4, 3), normal(9, 4, 2, seed=1)
    standing = [Wanderer(), tl.callbacks.WeightAveraging(0.5), tl.callbacks.EarlyStopping(10**9)]
    trainer.fit(
        data,
        batch_size=2,
        max_steps=steps,
        validation=(normal(3, 4, 3, seed=2), normal(3, 4, 2, seed=3)),
        validate_every=3 if carried else None,
        callbacks=[*standing, *callbacks],
        **options,
    )
    return trainer


def exactly(value):
    """Return a copy in which `==` compares types, shapes and bits."""
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return isinstance(value, list), [exactly(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return isinstance(value, np.ndarray), value.dtype.str, value.shape, value.tobytes()
    return type(value), value.hex() if isinstance(value, float) else value


def state(subject):
    return exactly(take_snapshot(subject))


def take_apart(data):
    """Return the bytes of a .tape file that come before its index, and the index."""
    offset, length, _ = msgpack.unpackb(data[-24:])
    return data[:offset], msgpack.unpackb(data[offset : offset + length])


def put_together(body, index):
    """Return a file whose checksum is valid, whatever the index says."""
    packed = index if isinstance(index, bytes) else msgpack.packb(index)
    checksum = zlib.crc32(body[:11] + packed)
    trailer = struct.pack(">BBQBQBI", 0x93, 0xCF, len(body), 0xCF, len(packed), 0xCE, checksum)
    return body + packed + trailer


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0xFF
    path.write_bytes(data)
