"""Matching the names in a PyTorch `state_dict` to a model's, where the match is unambiguous."""

import collections
import re
from collections.abc import Mapping

import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph, Use

_RECURRENT = re.compile(r"((?:weight|bias)_(?:ih|hh))_l(\d+)(_reverse)?")
_NUMBER = re.compile(r"(\d+)")


def rename(weights: Mapping[str, tl.Array], graph: Graph) -> dict[str, tl.Array]:
    """Return `weights` under the names of the graph's parameters. One with no match keeps its name.

    A layer goes to the node of its name, or else to the one whose roles and shapes are the same.
    Several layers of one shape are placed only if numbers alone tell them apart, in that order.
    A parameter that nodes share may be stored for any of them, or for several if the copies agree.
    """
    shapes = {str(parameter.name): parameter.shape for parameter in graph.parameters}
    needed = _roles(graph)
    weights = _without_prefix(weights, needed)
    stored = _layers(weights)
    places = _places(stored, weights, needed, shapes)

    renamed: dict[str, tl.Array] = {}
    left = {}
    for layer, names in stored.items():
        for role, name in names.items():
            if (use := needed[places[layer]].get(role) if layer in places else None) is None:
                left[f"{name} (unplaced)" if name in shapes else name] = weights[name]
                continue
            array = weights[name].T if use.transposed else weights[name]
            first = renamed.setdefault(use.name, array)
            if first is not array and not np.array_equal(first, array, equal_nan=True):
                left[f"{name} (the model ties it to {use.name}, but the copies differ)"] = array
    return renamed | left


def _roles(graph: Graph) -> dict[str, dict[str, Use]]:
    """Return the parameters by node and role. A shared one is listed for each node that uses it."""
    uses = {str(parameter.name): Use(str(parameter.name)) for parameter in graph.parameters}
    users = collections.Counter(use.name for n in graph.nodes for use in n.parameters.values())
    shared = {name for name in uses if users[name] > 1}
    for node in graph.nodes:
        for role, use in node.parameters.items():
            if use.name in shared:
                uses.setdefault(f"{node.name}.{role}", use)
    roles: dict[str, dict[str, Use]] = {}
    for name, use in uses.items():
        owner, _, role = name.rpartition(".")
        roles.setdefault(owner, {})[role] = use
    return roles


def _without_prefix(
    weights: Mapping[str, tl.Array], needed: Mapping[str, Mapping[str, Use]]
) -> Mapping[str, tl.Array]:
    """Drop as much of a prefix that all names have, such as `module.`, as makes most names fit."""
    candidates = [weights]
    while len({name.partition(".")[:2] for name in weights}) == 1 and "." in next(iter(weights)):
        weights = {name.partition(".")[2]: array for name, array in weights.items()}
        candidates.append(weights)

    def fitting(candidate: Mapping[str, tl.Array]) -> int:
        layers = _layers(candidate).items()
        return sum(role in needed.get(layer, ()) for layer, roles in layers for role in roles)

    return max(candidates, key=fitting)


def _places(
    stored: Mapping[str, Mapping[str, str]],
    weights: Mapping[str, tl.Array],
    needed: Mapping[str, Mapping[str, Use]],
    shapes: Mapping[str, tl.Shape],
) -> dict[str, str]:
    """Return the node for each stored layer that has one."""
    named = {layer: layer for layer in stored if layer in needed}
    # nn.Sequential counts activations too, so its "2" need not be a model's "2".
    counted = {layer for layer in stored if layer.rpartition(".")[2].isdecimal()}
    places = {k: node for k, node in named.items() if k not in counted or counted <= named.keys()}

    for stored_once in (False, True):  # Whether a shared parameter is stored for one node only.
        layers, nodes = collections.defaultdict(list), collections.defaultdict(list)
        for layer in sorted(stored.keys() - places.keys(), key=_natural):
            form = frozenset((role, weights[name].shape) for role, name in stored[layer].items())
            layers[form].append(layer)
        taken = set(places.values())
        given = {
            use.name
            for layer, node in places.items()
            for role, use in needed[node].items()
            if role in stored[layer]
        }
        for node in (node for node in needed if node not in taken):
            uses = {k: u for k, u in needed[node].items() if not (stored_once and u.name in given)}
            given.update(use.name for use in uses.values())
            wanted = {k: shapes[u.name][:: -1 if u.transposed else 1] for k, u in uses.items()}
            nodes[frozenset(wanted.items())].append(node)
        for form, alike in layers.items():
            if len(alike) == len(nodes[form]) and len({_NUMBER.sub("#", k) for k in alike}) == 1:
                places.update(zip(alike, nodes[form], strict=True))
    taken = set(places.values())
    return {layer: node for layer, node in named.items() if node not in taken} | places


def _layers(weights: Mapping[str, tl.Array]) -> dict[str, dict[str, str]]:
    """Group names by layer and role. The levels of a stacked module are `rnn_l0`, `rnn_l1`..."""
    parts = {name: name.rpartition(".") for name in weights}
    levels = {name: _RECURRENT.fullmatch(role) for name, (_, _, role) in parts.items()}
    stacked = {parts[name][0] for name, level in levels.items() if level and level[2] != "0"}
    layers: dict[str, dict[str, str]] = {}
    for name, (module, _, role) in parts.items():
        if level := levels[name]:
            role = level[1] + (level[3] or "")
            module += f"_l{level[2]}" if module in stacked else ""
        if role != "num_batches_tracked":  # Batch normalisation's counter, which is not a weight.
            layers.setdefault(module, {})[role] = name
    return layers


def _natural(name: str) -> list[tuple[int, str] | str]:
    """Sort "2" before "10"."""
    return [(len(part), part) if at % 2 else part for at, part in enumerate(_NUMBER.split(name))]
