"""Matching the names in a PyTorch `state_dict` to a model's, where the match is unambiguous."""

import collections
import re
from collections.abc import Mapping
from typing import Any

import tapeloom as tl

_RECURRENT = re.compile(r"((?:weight|bias)_(?:ih|hh))_l(\d+)(_reverse)?")
_NUMBER = re.compile(r"(\d+)")


def rename(weights: Mapping[str, Any], shapes: Mapping[str, tl.Shape]) -> dict[str, Any]:
    """Return `weights` under the names in `shapes`. A weight with no match keeps its name.

    A layer goes to the node of its name, or else to the one whose roles and shapes are the same.
    Several layers of one shape are placed only if numbers alone tell them apart, in that order.
    """
    stored = _layers(weights)
    needed: dict[str, dict[str, tl.Shape]] = {}
    for name, shape in shapes.items():
        node, _, role = name.rpartition(".")
        needed.setdefault(node, {})[role] = shape
    named = {layer: layer for layer in stored if layer in needed}
    # nn.Sequential counts activations too, so its "2" need not be a model's "2".
    counted = {layer for layer in stored if layer.rpartition(".")[2].isdecimal()}
    places = {k: node for k, node in named.items() if k not in counted or counted <= named.keys()}

    layers, nodes = collections.defaultdict(list), collections.defaultdict(list)
    for layer in sorted(stored.keys() - places.keys(), key=_natural):
        form = frozenset((role, weights[name].shape) for role, name in stored[layer].items())
        layers[form].append(layer)
    for node, roles in needed.items():
        if node not in places:
            nodes[frozenset(roles.items())].append(node)
    for form, alike in layers.items():
        if len(alike) == len(nodes[form]) and len({_NUMBER.sub("#", k) for k in alike}) == 1:
            places.update(zip(alike, nodes[form], strict=True))
    taken = set(places.values())
    places = {layer: node for layer, node in named.items() if node not in taken} | places

    renamed, left = {}, {}
    for layer, names in stored.items():
        for role, name in names.items():
            if layer in places:
                renamed[f"{places[layer]}.{role}" if places[layer] else role] = weights[name]
            else:
                left[name] = weights[name]
    return renamed | {f"{k} (unplaced)" if k in shapes else k: a for k, a in left.items()}


def _layers(weights: Mapping[str, Any]) -> dict[str, dict[str, str]]:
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


def _natural(name: str) -> list[Any]:
    """Sort "2" before "10"."""
    return [(len(part), part) if at % 2 else part for at, part in enumerate(_NUMBER.split(name))]
