"""For plugins that work on whole graphs, snapshots, files or hardware."""

from tapeloom._base.atomic import atomic_write
from tapeloom._base.errors import import_extra, suggest
from tapeloom._base.forks import delaying_forks
from tapeloom._base.names import Names
from tapeloom._base.pickling import unpickle
from tapeloom._base.settings import checked
from tapeloom._contracts.backend import Backend
from tapeloom._contracts.cell import Driver
from tapeloom._contracts.pass_context import PassContext
from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import fingerprint
from tapeloom._files.serializer import reader_for
from tapeloom._files.storage import (
    WeightReport,
    read_snapshot,
    take_snapshot,
    write_snapshot,
)
from tapeloom._graph import conditions, sizes
from tapeloom._graph.call import Passes
from tapeloom._graph.graph import Graph
from tapeloom._graph.layer import origin_of
from tapeloom._graph.node import Node, Use
from tapeloom._graph.shapes import free_specs, infer, place, with_unknown_value
from tapeloom._graph.tensors import Shared, Symbolic, spec_of
from tapeloom._model.descriptions import Profile, Summary
from tapeloom._plugins.component import Component, describe, rebuild
from tapeloom._plugins.hooks import hookspec
from tapeloom._plugins.migration import migrate
from tapeloom._plugins.registry import registry
from tapeloom._snapshots.differences import differences
from tapeloom._snapshots.snapshot import model_from_snapshot
from tapeloom._snapshots.upgrade import upgrade

__all__ = [
    "Backend",
    "Component",
    "Driver",
    "Graph",
    "Names",
    "Node",
    "PassContext",
    "Passes",
    "Profile",
    "Shared",
    "Strategy",
    "Summary",
    "Symbolic",
    "Use",
    "WeightReport",
    "atomic_write",
    "checked",
    "conditions",
    "delaying_forks",
    "describe",
    "differences",
    "fingerprint",
    "free_specs",
    "hookspec",
    "import_extra",
    "infer",
    "migrate",
    "model_from_snapshot",
    "origin_of",
    "place",
    "read_snapshot",
    "reader_for",
    "rebuild",
    "registry",
    "sizes",
    "spec_of",
    "suggest",
    "take_snapshot",
    "unpickle",
    "upgrade",
    "with_unknown_value",
    "write_snapshot",
]
