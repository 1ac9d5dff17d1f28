"""Sharpness-aware minimisation (Foret and others, 2021), as a loop of one's own.

    python contrib/examples/sharpness_aware.py

It needs only the base install. The data is made up: the class is the sign of a product.
"""

import argparse
import math

import numpy as np

import tapeloom as tl


def sam_step(trainer: tl.Trainer, batch: tl.Batch, radius: float = 0.05) -> float:
    """Step with the gradient from `radius` uphill, and return the loss where the step began."""
    loss, here = trainer.gradients(batch)
    norm = math.sqrt(sum(float(np.square(gradient).sum()) for gradient in here.values()))
    before = trainer.parameters.copied()
    try:
        for name, gradient in here.items():
            trainer.parameters[name] = before[name] + radius / (norm + 1e-12) * gradient
        uphill = trainer.gradients(batch)[1]
    finally:
        for name in here:
            trainer.parameters[name] = before[name]
    # The running statistics should describe the real weights, not the shifted ones.
    trainer.apply_gradients(uphill, statistics=here.statistics)
    return loss


def main() -> None:
    """Train a small classifier, and print its accuracy on rows that it has not seen."""
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    random = np.random.default_rng(0)
    inputs = random.standard_normal((1200, 4), "float32")
    labels = (inputs[:, 0] * inputs[:, 1] > 0).astype(int)
    x = tl.Input("x", ("batch", 4))
    hidden = tl.layers.BatchNorm()(tl.layers.Dense(32, "relu")(x))
    model = tl.Model(x, tl.layers.Dense(2)(hidden))
    trainer = tl.Trainer(model, "cross_entropy", tl.optimizers.Adam(0.01), metrics=["accuracy"])
    for _ in range(300):
        rows = random.integers(1000, size=32)
        sam_step(trainer, tl.Batch(inputs[rows], labels[rows]))
    print(f"Accuracy: {trainer.evaluate((inputs[1000:], labels[1000:]))['accuracy']:.1%}")


if __name__ == "__main__":
    main()
