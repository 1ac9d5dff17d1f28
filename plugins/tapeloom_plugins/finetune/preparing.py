"""Making a trainer for a model that was trained elsewhere."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node
from tapeloom_plugins.finetune import mnn
from tapeloom_plugins.finetune.edits import trial_specs
from tapeloom_plugins.finetune.mnn_config import Config, read_config

PathLike: TypeAlias = str | os.PathLike[str]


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
    given = model
    model = model if isinstance(model, tl.Model) else tl.load(model)
    plan, losses = plan or tl.Plan(), None
    if config is not None:
        config = read_config(config)
        model, translated = mnn.translate(model, config)
        plan, optimizer = _joined(plan, translated), optimizer or mnn.optimizer_for(config)
        if loss is None and "op" in config.get("Loss", {}):
            loss = {config["Loss"]["op"]: "value"}
        elif loss is None:
            model, losses = mnn.with_default_loss(model, plan)
    if losses is None:
        if loss is None:
            raise tl.UsageError("Fine-tuning needs a loss, such as 'cross_entropy' or 'mse'.")
        losses = _attached(model.graph, loss)
    chosen = tl.Optimizer.resolve(optimizer or "adam")
    rated = {
        name: {**plan.groups.get(name, {}), "lr": rate} for name, rate in (rates or {}).items()
    }
    options.setdefault("metrics", _default_metrics(losses))
    return tl.Trainer(
        model.clone() if model is given else model,
        losses,
        chosen if lr is None else attrs.evolve(chosen, lr=lr),
        plan=attrs.evolve(plan, groups=plan.groups | rated),
        **options,
    )


def _joined(first: tl.Plan, second: tl.Plan) -> tl.Plan:
    return tl.Plan(
        freeze=first.freeze + second.freeze,
        train_only=first.train_only + second.train_only,
        stop_gradient=first.stop_gradient + second.stop_gradient,
        groups=first.groups | {k: v for k, v in second.groups.items() if k not in first.groups},
    )


def _attached(graph: Graph, loss: Any) -> dict[str, tl.Loss]:
    """Resolve the losses, and move a lone one that takes logits to before its squashing."""
    named = loss if isinstance(loss, Mapping) else {next(iter(graph.outputs)): loss}
    losses = {name: tl.Loss.resolve(item) for name, item in named.items()}
    if len(losses) != 1:  # Their targets go by these names.
        return losses
    ((name, only),) = losses.items()
    if name not in graph.outputs or graph.output_batch_axes.get(name, 0):
        return losses
    nodes = {node.outputs[0]: node for node in graph.nodes}
    node = nodes.get(graph.outputs[name])
    if node is not None and _repeats(only, node, graph) and node.inputs[0] in nodes:
        return {str(node.inputs[0]): only}
    return losses


def _repeats(loss: tl.Loss, node: Node, graph: Graph) -> bool:
    """Whether the node does the squashing that the loss does itself."""
    layer: Any = node.layer
    if isinstance(loss, tl.losses.BinaryCrossEntropy):
        return isinstance(layer, tl.layers.Activation) and isinstance(
            layer.function, tl.activations.Sigmoid
        )
    if not (isinstance(loss, tl.losses.CrossEntropy) and isinstance(layer, tl.layers.Softmax)):
        return False
    return bool(layer.axis in (-1, trial_specs(graph, "float32")[node.outputs[0]].ndim - 1))


def _default_metrics(losses: Mapping[str, tl.Loss]) -> dict[str, list[str]]:
    labels = {tl.losses.CrossEntropy: "accuracy", tl.losses.BinaryCrossEntropy: "binary_accuracy"}
    return {name: [labels[type(loss)]] for name, loss in losses.items() if type(loss) in labels}
