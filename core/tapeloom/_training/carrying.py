"""The contract for carrying recurrent state from one batch to the next."""

from collections.abc import Mapping

from tapeloom._contracts.strategy import Strategy
from tapeloom._execution.batches import Batch
from tapeloom._execution.binding import Binding
from tapeloom._execution.flat import NamedArrays
from tapeloom._graph.call import Array
from tapeloom._graph.graph import Graph
from tapeloom._model.model import Model
from tapeloom._training.objective import Objective, Shard


class CarriedState:
    """Moves recurrent state in and out of an objective's bindings. A plugin implements it.

    Attributes:
        graph: The objective's, with nodes added that carry state.
        stateful: The nodes that are to be given state.
        is_plain: Whether `prepare` leaves every batch as it is.
    """

    graph: Graph
    stateful: frozenset[str]
    is_plain: bool

    def __init__(self, model: Model, objective: Objective, parameters: NamedArrays) -> None: ...

    def prepare(self, batch: Batch, carried: Mapping[str, Array]) -> Batch:
        """Return a batch as `graph` takes it. State that grows may need another `graph` for it."""
        return batch

    def load(
        self, binding: Binding, batch: Batch, carried: Mapping[str, Array], shard: Shard
    ) -> None:
        """Copy in this rank's rows of the carried state, with zeros in the rows that are reset."""

    def after(
        self, binding: Binding, batch: Batch, shard: Shard, strategy: Strategy
    ) -> dict[str, Array]:
        """Return the state of every row, so that a run can resume on any number of ranks."""
        raise NotImplementedError
