"""The training plan: what trains, and with which settings."""

import bisect
import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from tapeloom._base.errors import UsageError, suggest
from tapeloom._base.pickling import Picklable
from tapeloom._base.settings import checked
from tapeloom._contracts.optimizer import Optimizer
from tapeloom._graph.graph import Graph

DEFAULT_GROUP = "default"
_MOST_PROBLEMS = 10  # A suggestion looks at every name.


def _patterns(given: str | Sequence[str]) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str) else given
    return tuple(checked("A plan's patterns", listed, tuple[str, ...]))


def _groups(given: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, object]]:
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
    users = {name: used for name, used in by_node.items() if used}
    members = _Members(users | {name: [name] for name in declared})
    frozen = members.match("freeze", plan.freeze)
    nodes = _Members({name: [name] for name in by_node})
    stopped = nodes.match("stop_gradient", plan.stop_gradient)
    stopped |= {name for name in by_node if name.partition(" > ")[0] in stopped}
    only = members.match("train_only", plan.train_only) if plan.train_only else set(declared)
    allowed, insisted = only - frozen, set(plan.train_only)

    reached = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if node.name not in stopped and reached.intersection(node.outputs):
            reached |= node.differentiable_reads()
    learns = {
        name
        for name in (allowed & reached) - graph.deciding_values()
        if not declared[name].statistic and (declared[name].trainable or name in insisted)
    }
    statistics: set[str] = set()
    for node in graph.pruned().nodes:
        own = {name for name in by_node[node.name] if declared[name].statistic}
        weights = set(by_node[node.name]) - own
        active = bool(weights & learns) if weights else own <= allowed and node.name not in stopped
        if active and not own & frozen and not graph.one_at_a_time:
            statistics |= own

    group_of: dict[str, str] = {}
    for group, settings in plan.groups.items():
        for name in members.match(f"the group {group!r}", settings["parameters"]):
            group_of.setdefault(name, group)
    trained = [name for name in declared if name in learns]
    groups: dict[str, list[str]] = {group: [] for group in (*plan.groups, DEFAULT_GROUP)}
    for name in trained:
        groups[group_of.get(name, DEFAULT_GROUP)].append(name)
    return Selection(
        groups,
        trained,
        [name for name in declared if name in statistics],
        frozenset(stopped),
    )


class _Members:
    """The names that patterns can match, each with the members that it stands for.

    They are sorted from both ends, so that a pattern is tried only on names that begin or end as
    it does.
    """

    def __init__(self, members: Mapping[str, list[str]]) -> None:
        self._members = members
        self._forwards = sorted(members)
        self._backwards = sorted(name[::-1] for name in members)

    def match(self, where: str, patterns: Sequence[str]) -> set[str]:
        """Return the members of all that the patterns match. Each must match something."""
        matches = {pattern: self._names(pattern) for pattern in patterns}
        if unmatched := [pattern for pattern, names in matches.items() if not names]:
            problems = [
                f"{pattern!r} in {where} matches nothing. {suggest(pattern, self._members)}"
                for pattern in unmatched[:_MOST_PROBLEMS]
            ]
            if len(unmatched) > _MOST_PROBLEMS:
                problems.append(f"{len(unmatched) - _MOST_PROBLEMS} more match nothing.")
            raise UsageError(" ".join(problems))
        names = {name for names in matches.values() for name in names}
        return {member for name in names for member in self._members[name]}

    def _names(self, pattern: str) -> list[str]:
        # The exact name comes first: imported names can hold brackets, which a glob misreads.
        if pattern in self._members:
            return [pattern]
        inside = [self._forwards[at] for at in _beginning(self._forwards, f"{pattern}.")]
        literals = re.split(r"[][*?]", pattern)
        if len(literals) == 1:
            return inside
        heads = _beginning(self._forwards, literals[0])
        tails = _beginning(self._backwards, literals[-1][::-1])
        if len(heads) <= len(tails):
            candidates = [self._forwards[at] for at in heads]
        else:
            candidates = [self._backwards[at][::-1] for at in tails]
        return inside + [name for name in candidates if fnmatch.fnmatchcase(name, pattern)]


def _beginning(names: Sequence[str], prefix: str) -> range:
    """Return the positions of the sorted names that begin with `prefix`."""
    stop = bisect.bisect_right(names, prefix, key=lambda name: name[: len(prefix)])
    return range(bisect.bisect_left(names, prefix), stop)
