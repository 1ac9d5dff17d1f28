"""Training an imported net further, with the settings that recur stored."""

from typing import Any

from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom_plugins.formats.recur.adagrad import RecurAdagrad
from tapeloom_plugins.formats.recur.alphabets import stored_settings
from tapeloom_plugins.formats.recur.fields import padded
from tapeloom_plugins.formats.recur.loss import RecurCrossEntropy

DEFAULT_DEPTH = 30
RATES = {
    "learn_rate": 0.001,
    "ho_scale": 1.0,
    "momentum": 0.95,
    "momentum_weight": 0.5,
    "min_error_factor": 1e-11,
}
"""The real-valued training settings in the order of a file, with values for a new one."""


def trainer_for(model: tl.Model) -> tl.Trainer:
    """Return a trainer whose update, for one time step of one stream, is as large as recur's."""
    record, head = model.metadata["recur"], model.parameters["head.weight"]
    groups = {"head": {"lr": record["learn_rate"] * record["ho_scale"]}}
    if "learn_rate_scale" in record:
        groups["bottom"] = {"lr": record["learn_rate"] * record["learn_rate_scale"]}
    loss: tl.Loss
    if "text" not in model.metadata:
        loss = tl.losses.MSE(scale=len(head) / 2)  # Its gradient is then output minus target.
    elif classes := model.metadata["text"]["classes"]:
        loss = RecurCrossEntropy(len(classes))
    else:
        loss = tl.losses.CrossEntropy()
    return tl.Trainer(
        model,
        loss,
        _optimizer(record),
        plan=tl.Plan(groups=groups),
        # In place of recur's soft clips on the error, which begin at this size.
        clip_norm=2.0 * padded(1 + head.shape[1]),
    )


def _optimizer(record: dict[str, Any]) -> tl.Optimizer:
    """Only multi-class models store their learning method. recur's default is method 0."""
    method = stored_settings(record["metadata"]).get("learning_method")
    rate, momentum = record["learn_rate"], min(record["momentum"], 1 - 1e-7)
    if method == 4:
        return RecurAdagrad(rate)
    if method == 1:
        return tl.optimizers.SGD(rate, momentum, nesterov=True)
    weight = momentum / (1 + momentum) if method == 2 else record["momentum_weight"]
    return tl.optimizers.SGD(rate, momentum, momentum_weight=1.0 if method == 3 else weight)


def recur_streams(
    model: tl.Model, inputs: ArrayLike, targets: ArrayLike, *, streams: int = 1, interval: int = 1
) -> tl.Source:
    """Return `tl.sources.Streams` at the depth that recur stored with `model`.

    By default it trains as recur does: one stream, with an update after every time step.
    """
    if "recur" not in model.metadata:
        raise tl.UsageError("This model did not come from recur. Use tapeloom.sources.Streams.")
    depth = max(model.metadata["recur"].get("depth", DEFAULT_DEPTH), interval)
    return tl.sources.Streams(inputs, targets, streams=streams, interval=interval, depth=depth)
