"""What a model says of its nodes, their shapes and their times, for people to read."""

from collections.abc import Mapping
from typing import Protocol

import attrs

from tapeloom._base.pickling import Picklable
from tapeloom._execution.binder import Binder
from tapeloom._graph.graph import Graph
from tapeloom._graph.tensors import Axes
from tapeloom._plugins.services import service


@attrs.frozen
class Row(Picklable):
    """One node. A shared parameter is counted at its first use."""

    name: str
    layer: str
    inputs: tuple[str, ...]
    shape: Axes | None
    parameters: int


@attrs.frozen(repr=False)
class Summary(Picklable):
    """What `Model.summary` finds. Print it, or show it in a notebook.

    Attributes:
        rows: The inputs, then the nodes.
        parameters: The number of parameter elements.
        sizes: The free axes' sizes for which the arena was planned.
        arena_bytes: The arena for a forward and backward pass, if it can be planned.
        live_bytes: The most of that which is in use at once.
    """

    rows: tuple[Row, ...]
    parameters: int
    sizes: dict[str, int]
    arena_bytes: int | None
    live_bytes: int | None

    def __repr__(self) -> str:
        return service(Show)(self, html=False)

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _repr_html_(self) -> str:
        return service(Show)(self, html=True)


@attrs.frozen
class NodeTime(Picklable):
    """One node's median seconds in each pass, and why it has no kernel, or "" if it has one."""

    name: str
    layer: str
    forward: float
    backward: float
    without_kernel: str


@attrs.frozen(repr=False)
class Profile(Picklable):
    """What `Model.profile` finds. Print it, or show it in a notebook.

    Attributes:
        rows: The nodes that do work, slowest first. Views, constants and fused nodes do none.
        shapes: The shapes of the inputs that were timed.
        backend: The backend's name.
    """

    rows: tuple[NodeTime, ...]
    shapes: dict[str, tuple[int, ...]]
    backend: str

    def __repr__(self) -> str:
        return service(Show)(self, html=False)

    def _repr_html_(self) -> str:
        return service(Show)(self, html=True)


class Summarise(Protocol):
    def __call__(self, graph: Graph, binder: Binder, given: Mapping[str, int]) -> Summary: ...


class Show(Protocol):
    def __call__(self, table: Summary | Profile | list[dict[str, float]], *, html: bool) -> str: ...
