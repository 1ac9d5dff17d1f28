"""A cascade of second-order audio filters, each in transposed direct form II."""

import numpy as np

import tapeloom as tl

LOSS = "mse"


def build(sections: int = 4, **options: object) -> tl.Model:
    """Return a model from sound, (batch, time), to the filtered sound."""
    sound = tl.Input("sound", ("batch", "time"))
    b = tl.Parameter((sections, 3), np.tile([0.5, 0.2, 0.1], (sections, 1)), name="b")
    a = tl.Parameter((sections, 2), tl.initializers.Uniform(-0.4, 0.4), name="a")

    def step(delays, x):
        following = []
        for (z1, z2), (b0, b1, b2), (a1, a2) in zip(delays, b, a, strict=True):
            y = b0 * x + z1
            following.append((b1 * x - a1 * y + z2, b2 * x - a2 * y))
            x = y
        return following, x

    return tl.Model(sound, tl.scan(step, [(0.0, 0.0)] * sections, sound)[1], **options)


def data(rows: int, time: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return noise before and after a resonance."""
    sound = np.random.default_rng(0).standard_normal((rows, time))
    ringing = 0.3 * 0.8 ** np.arange(40) * np.cos(0.6 * np.arange(40))
    return {"sound": sound}, np.array([np.convolve(row, ringing)[:time] for row in sound])
