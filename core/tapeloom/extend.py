"""For plugins that work on whole graphs, snapshots, files or hardware."""

from tapeloom._atomic import atomic_write, sync_folder
from tapeloom._backend import Backend
from tapeloom._cell import Driver
from tapeloom._component import Component, describe, rebuild
from tapeloom._data import fingerprint
from tapeloom._errors import import_extra, suggest
from tapeloom._graph import Graph, Node, Use
from tapeloom._hooks import hookspec
from tapeloom._layer import Passes
from tapeloom._migration import migrate
from tapeloom._registry import registry
from tapeloom._serializer import reader_for
from tapeloom._settings import checked
from tapeloom._shapes import infer
from tapeloom._snapshot import model_from_snapshot
from tapeloom._storage import read_snapshot, take_snapshot, write_snapshot
from tapeloom._strategy import Strategy
from tapeloom._upgrade import upgrade

__all__ = [
    "Backend",
    "Component",
    "Driver",
    "Graph",
    "Node",
    "Passes",
    "Strategy",
    "Use",
    "atomic_write",
    "checked",
    "describe",
    "fingerprint",
    "hookspec",
    "import_extra",
    "infer",
    "migrate",
    "model_from_snapshot",
    "read_snapshot",
    "reader_for",
    "rebuild",
    "registry",
    "suggest",
    "sync_folder",
    "take_snapshot",
    "upgrade",
    "write_snapshot",
]
