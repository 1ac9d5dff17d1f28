"""Making a trainer for a model that was trained elsewhere."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs

import tapeloom as tl
from tapeloom.extend import checked, suggest
from tapeloom_plugins.parts.copying import with_graph
from tapeloom_plugins.tasks.finetune import mnn
from tapeloom_plugins.tasks.finetune.mnn_config import Config, read_config

PathLike: TypeAlias = str | os.PathLike[str]

PREPARING_OPTIONS = {
    *("optimizer", "plan", "config", "lr", "rates"),
    *("schedule", "metrics", "clip_norm", "accumulate", "strategy"),
}


def check_options(function: str, given: Iterable[str], known: set[str]) -> None:
    """Refuse an option that a function does not have."""
    for name in set(given) - known:
        raise tl.UsageError(f"{function} has no option {name!r}. {suggest(name, sorted(known))}")


def prepare_finetuning(
    model: tl.Model | PathLike,
    loss: tl.Loss | str | Mapping[str, tl.Loss | str] | None = None,
    optimizer: tl.Optimizer | str | None = None,
    *,
    plan: tl.Plan | None = None,
    config: Config | None = None,
    lr: float | None = None,
    rates: Mapping[str, float] | None = None,
    **options: Any,
) -> tl.Trainer:
    """Return a trainer for a copy of `model`. Saved as a `.tape`, it trains on a base install.

    Args:
        model: A model, or the path of one.
        loss: For the first output, or a dict by output or node. `{node: "value"}` uses a node
            as the loss. By default, that of `config`.
        optimizer: By default that of `config`, or else Adam.
        plan: What trains. It adds to what `config` says.
        config: MNN's JSON, as a path or a dict.
        lr: The learning rate.
        rates: Other learning rates, by a group's name or else by a pattern of parameters.
        **options: For `Trainer`. A classification loss brings accuracy as its `metrics`.
    """
    check_options("prepare_finetuning", options, PREPARING_OPTIONS)
    model = model if isinstance(model, tl.Model) else tl.load(model)
    plan = checked("plan", plan, tl.Plan | None) or tl.Plan()
    if config is not None:
        config = read_config(config)
        model, translated = mnn.translate(model, config)
        plan = _joined(plan, translated)
        if loss is None and "op" in config.get("Loss", {}):
            loss = {config["Loss"]["op"]: "value"}
        optimizer = optimizer or mnn.optimizer_for(config, summed=loss is None)
        if loss is None:
            model, loss = mnn.with_default_loss(model, plan)
    if loss is None:
        raise tl.UsageError("Fine-tuning needs a loss, such as 'cross_entropy' or 'mse'.")
    named = loss if isinstance(loss, Mapping) else {next(iter(model.graph.outputs)): loss}
    losses = {name: tl.Loss.resolve(item) for name, item in named.items()}
    metrics = options.pop("metrics", _default_metrics(losses))
    chosen = tl.Optimizer.resolve(optimizer or "adam")
    rated = {
        name: {**plan.groups.get(name, {}), "lr": rate} for name, rate in (rates or {}).items()
    }
    return tl.Trainer(
        with_graph(model, model.graph),
        losses,
        chosen if lr is None else attrs.evolve(chosen, lr=lr),
        plan=attrs.evolve(plan, groups=plan.groups | rated),
        metrics=metrics,
        **options,
    )


def _joined(first: tl.Plan, second: tl.Plan) -> tl.Plan:
    return tl.Plan(
        freeze=first.freeze + second.freeze,
        train_only=first.train_only + second.train_only,
        stop_gradient=first.stop_gradient + second.stop_gradient,
        groups=first.groups | {k: v for k, v in second.groups.items() if k not in first.groups},
    )


def _default_metrics(losses: Mapping[str, tl.Loss]) -> dict[str, list[str]]:
    labels = {tl.losses.CrossEntropy: "accuracy", tl.losses.BinaryCrossEntropy: "binary_accuracy"}
    return {name: [labels[type(loss)]] for name, loss in losses.items() if type(loss) in labels}
