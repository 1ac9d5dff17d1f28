"""The training plan: what trains, and with which settings."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from tapeloom._base.errors import UsageError, suggest
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import checked
from tapeloom._contracts.optimizer import Optimizer
from tapeloom._graph.graph import Graph

DEFAULT_GROUP = "default"


def _patterns(given: str | Sequence[str]) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str) else given
    return tuple(checked("A plan's patterns", listed, tuple[str, ...]))


def _groups(given: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    if not isinstance(given, Mapping) or not all(isinstance(g, Mapping) for g in given.values()):
        raise UsageError(f"groups must look like {{'head.*': {{'lr': 0.1}}}}, but got {given!r}.")
    if DEFAULT_GROUP in given:
        raise UsageError(
            f"The group {DEFAULT_GROUP!r} has the optimizer's own settings. Rename yours."
        )
    groups = {
        name: {**group, "parameters": _patterns(group.get("parameters", name))}
        for name, group in given.items()
    }
    for group in groups.values():
        if isinstance(group.get("optimizer"), type):  # A file can hold settings, but no class.
            group["optimizer"] = Optimizer.resolve(group["optimizer"])
    return groups


@attrs.frozen(kw_only=True)
class Plan(Picklable):
    """A choice of which parameters train, and with which optimizer settings.

    Each pattern is a name or a glob, of parameters or of the nodes that use them.

    Attributes:
        freeze: Leave these as they are, statistics included.
        train_only: Freeze all but these.
        stop_gradient: Nodes that pass no gradient, not even to their own parameters.
        groups: Optimizer settings by group, such as `{"head.*": {"lr": 0.1}}`. A group's patterns
            are its `"parameters"` entry, or else its name. The first group to match wins. An
            `"optimizer"` entry gives the group an optimizer of its own.
    """

    freeze: tuple[str, ...] = attrs.field(default=(), converter=_patterns)
    train_only: tuple[str, ...] = attrs.field(default=(), converter=_patterns)
    stop_gradient: tuple[str, ...] = attrs.field(default=(), converter=_patterns)
    groups: dict[str, dict[str, Any]] = attrs.field(factory=dict, converter=_groups)


@attrs.frozen
class Selection:
    """What a plan comes to for one graph: parameters by group and by kind, and stopped nodes."""

    groups: dict[str, list[str]]
    trained: list[str]
    statistics: list[str]
    stopped: frozenset[str]


def select(plan: Plan, graph: Graph) -> Selection:
    """Work out which parameters learn from the outputs of `graph`, and in which groups."""
    declared = {str(parameter.name): parameter for parameter in graph.parameters}
    by_node = {
        node.name: [name for name in node.reads() if name in declared] for node in graph.nodes
    }
    members = {name: [name] for name in declared}
    members = {name: used for name, used in by_node.items() if used} | members
    frozen = _match("freeze", plan.freeze, members)
    stopped = _match("stop_gradient", plan.stop_gradient, {name: [name] for name in by_node})
    only = _match("train_only", plan.train_only, members) if plan.train_only else set(declared)
    allowed = only - frozen

    reached = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if node.name not in stopped and reached.intersection(node.outputs):
            reached |= node.differentiable_reads()
    learns = {
        name
        for name in (allowed & reached) - graph.deciding_values()
        if not declared[name].statistic and (declared[name].trainable or name in plan.train_only)
    }
    statistics: set[str] = set()
    for node in graph.pruned().nodes:
        own = {name for name in by_node[node.name] if declared[name].statistic}
        weights = set(by_node[node.name]) - own
        active = bool(weights & learns) if weights else own <= allowed and node.name not in stopped
        if active and not own & frozen and not graph.one_at_a_time:
            statistics |= own

    groups, left = {}, [name for name in declared if name in learns]
    for group, settings in plan.groups.items():
        matched = _match(f"the group {group!r}", settings["parameters"], members)
        groups[group] = [name for name in left if name in matched]
        left = [name for name in left if name not in matched]
    return Selection(
        {**groups, DEFAULT_GROUP: left},
        [name for name in declared if name in learns],
        [name for name in declared if name in statistics],
        frozenset(stopped),
    )


def _match(where: str, patterns: Sequence[str], members: Mapping[str, list[str]]) -> set[str]:
    found: set[str] = set()
    problems = []
    for pattern in patterns:
        # The exact name comes first: imported names can hold brackets, which a glob misreads.
        names = (
            [pattern]
            if pattern in members
            else [
                name
                for name in members
                if fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")
            ]
        )
        if not names:
            problems.append(f"{pattern!r} in {where} matches nothing. {suggest(pattern, members)}")
        found.update(member for name in names for member in members[name])
    if problems:
        raise UsageError(" ".join(problems))
    return found
