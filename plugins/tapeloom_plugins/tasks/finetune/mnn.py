"""Translating MNN's configuration into graph edits, a plan and an optimizer."""

import warnings
from collections.abc import Mapping, Sequence

import attrs

import tapeloom as tl
from tapeloom.extend import Graph, Node, suggest
from tapeloom_plugins.parts.copying import with_graph
from tapeloom_plugins.tasks.finetune.edits import inputs_to_parameters, producers, set_input_shapes
from tapeloom_plugins.tasks.finetune.layers import SumOfSquares
from tapeloom_plugins.tasks.finetune.mnn_config import Settings

_PENALTY = "(L2)"
_PENALTY_FACTOR = 0.0005
_BATCH_NORM_MOMENTUM = 0.99
# What MNN calls the weights that it moves out of these operations.
_CONVOLUTION_SUFFIXES = {"weight": "_Weight", "bias": "_Bias"}
_BATCH_NORM_SUFFIXES = {
    "weight": "_BN_Gamma_Weight",
    "bias": "_BN_Beta_Bias",
    "running_mean": "_BN_RunningMean_Weight",
    "running_var": "_BN_RunningVariance_Weight",
}


def optimizer_for(config: Settings, *, summed: bool) -> tl.Optimizer:
    """Return the optimizer. MNN's file has no rate, and a `summed` loss needs a low one for SGD."""
    if config.get("Optimizer", {}).get("type") == "ADAM":
        # MNN divides by √(v + 1e-8) + 5e-5. The inner term matters only for tiny gradients.
        return tl.optimizers.Adam(form="keras", eps=5e-5)
    return tl.optimizers.SGD(lr=1e-5 if summed else 1e-3, momentum=0.9)


def translate(model: tl.Model, config: Settings) -> tuple[tl.Model, tl.Plan]:
    """Return the edited model and its plan, or say every name that matches nothing."""
    settings, names = config.get("Optimizer", {}), _Names(model.graph)
    inputs = [source.name for source in model.graph.inputs]
    shapes, fixed = config.get("Shape", {}), settings.get("FixAsConstOps", ())
    if shaped := names.exact("Shape", list(shapes), {name: name for name in inputs}):
        model = set_input_shapes(model, {name: shapes[name] for name in shaped})
    if found := names.exact("FixAsConstOps", fixed, {name: name for name in inputs}):
        model = inputs_to_parameters(model, found)
    model = _with_momentum(model, config.get("BatchNorm", {}).get("momentum", _BATCH_NORM_MOMENTUM))

    names.graph = model.graph
    nodes = {name: node.name for name, node in producers(model.graph).items()}
    names.exact("Loss.op", list(config.get("Loss", {}).values()), nodes)
    stopped = names.exact("StopBackPropOps", settings.get("StopBackPropOps", ()), nodes)
    only, never = settings.get("OnlyUpdateOps", ()), settings.get("NoUpdateOps", ())
    if only and never:
        _warn("As in MNN, NoUpdateOps is ignored because OnlyUpdateOps is not empty.")
    fixed_by_default = {p.name for p in model.graph.parameters if not p.trainable}
    chosen = names.containing("OnlyUpdateOps", only)
    plan = tl.Plan(
        train_only=[n for n in chosen if n in only or n not in fixed_by_default],
        freeze=names.containing("NoUpdateOps", () if only else never),
        stop_gradient=stopped,
        groups=_groups(settings.get("ParameterOptConfig", ()), names),
    )
    if chosen and not plan.train_only:
        names.problems.append(
            f"OnlyUpdateOps matches only constants: name one of {chosen} in full."
        )
    if names.problems:
        raise tl.UsageError(f"The configuration does not fit the model. {' '.join(names.problems)}")
    return model, plan


def with_default_loss(model: tl.Model, plan: tl.Plan) -> tuple[tl.Model, dict[str, tl.Loss]]:
    """Return the model and losses for Σ(y − target)² + 0.0005·Σp², over the trained p."""
    graph = model.graph
    losses: dict[str, tl.Loss] = {min(graph.outputs): tl.losses.MSE(reduction="sum")}
    groups = tl.Trainer(model, losses, "sgd", plan=plan).groups.values()
    trained = tuple(name for group in groups for name in group.parameters)
    penalty = Node(_PENALTY, SumOfSquares(once=not graph.one_at_a_time), trained, (_PENALTY,))
    nodes = (*(node for node in graph.nodes if node.name != _PENALTY), penalty)
    losses[_PENALTY] = tl.losses.Value(reduction="sum", scale=_PENALTY_FACTOR)
    return with_graph(model, attrs.evolve(graph, nodes=nodes)), losses


def _with_momentum(model: tl.Model, momentum: float) -> tl.Model:
    if momentum > 1:
        raise tl.UsageError(f"BatchNorm.momentum must be from 0 to 1, but is {momentum}.")
    nodes = [
        attrs.evolve(
            node, layer=attrs.evolve(node.layer, momentum=1 - momentum, biased_variance=True)
        )
        if isinstance(node.layer, tl.layers.BatchNorm)
        else node
        for node in model.graph.nodes
    ]
    return with_graph(model, attrs.evolve(model.graph, nodes=tuple(nodes)))


def _groups(entries: Sequence[Settings], names: "_Names") -> dict[str, dict[str, list[str]]]:
    owners: dict[str, str] = {}
    groups: dict[str, dict[str, list[str]]] = {}
    for entry in entries:
        if len(entry) < 2:
            _warn(f"As in MNN, {dict(entry)} is skipped: it needs WeightNames and LrName.")
            continue
        groups.setdefault(entry["LrName"], {"parameters": []})
        for name in names.exact("WeightNames", entry["WeightNames"], names.spellings()):
            owners.setdefault(name, entry["LrName"])
    for name, group in owners.items():
        groups[group]["parameters"].append(name)
    return groups


def _warn(message: str) -> None:
    warnings.warn(message, tl.TapeloomWarning, stacklevel=2)


@attrs.define
class _Names:
    """Matches names by MNN's rules, and collects those that match nothing."""

    graph: Graph
    problems: list[str] = attrs.Factory(list)

    def exact(self, key: str, entries: Sequence[str], known: Mapping[str, str]) -> list[str]:
        self.problems += [
            f"{entry!r} in {key} matches nothing. {suggest(entry, known)}"
            for entry in entries
            if entry not in known
        ]
        return [known[entry] for entry in entries if entry in known]

    def containing(self, key: str, entries: Sequence[str]) -> list[str]:
        """Return the parameters whose own names, or failing that MNN's, contain an entry."""
        own, found = self._own(), []
        for entry in entries:
            matches = [name for name in own if entry in name]
            matches = matches or [name for alias, name in self._moved().items() if entry in alias]
            if not matches:
                self.problems.append(f"{entry!r} in {key} matches nothing. {suggest(entry, own)}")
            found += matches
        return list(dict.fromkeys(found))

    def spellings(self) -> dict[str, str]:
        """Return each parameter under its own name and under those that MNN would give it."""
        own = self._own()
        suffixed = {f"{n}_Weight": n for n in own if "Weight" not in n and "Bias" not in n}
        return self._moved() | suffixed | {name: name for name in own}

    def _own(self) -> list[str]:
        return [str(parameter.name) for parameter in self.graph.parameters]

    def _moved(self) -> dict[str, str]:
        own, moved = set(self._own()), dict[str, str]()
        for node in self.graph.nodes:
            if isinstance(node.layer, tl.layers.Conv | tl.layers.ConvTranspose):
                suffixes = _CONVOLUTION_SUFFIXES
            elif isinstance(node.layer, tl.layers.BatchNorm):
                suffixes = _BATCH_NORM_SUFFIXES
            else:
                continue
            for role, use in node.parameters.items():
                if use.name in own:
                    moved |= {s + suffixes[role]: use.name for s in (node.name, node.outputs[0])}
        return moved
