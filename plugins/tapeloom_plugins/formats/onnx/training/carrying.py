"""The recurrent state that a training file carries from one window to the next."""

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Graph
from tapeloom.internal import state_of
from tapeloom_plugins.formats.onnx.exporting.carrying import require_whole_hops
from tapeloom_plugins.formats.onnx.exporting.translating import shape_vector
from tapeloom_plugins.formats.onnx.training.forward import Forward
from tapeloom_plugins.formats.onnx.training.updating import Outcome, total_of
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.tracer import Tracer
from tapeloom_plugins.streaming.carried_state import CarriedState


class Carrying:
    """A trainer's plan for windows, as the inputs and outputs of a file.

    Attributes:
        plan: That of the model, up to its losses.
        stateful: The nodes that carry state.
        starts: The default of each block's input: zeros for one row, which serve for any number.
    """

    def __init__(self, trainer: tl.Trainer) -> None:
        carrier = state_of(trainer).runner.carrier
        assert isinstance(carrier, CarriedState)
        self._nodes, self.plan, self.stateful = carrier.graph.nodes, carrier.plan, carrier.stateful
        self.starts: dict[str, tl.Array] = {}
        self._names: dict[str, str] = {}
        if self.plan.lagging or self.plan.growing:
            raise tl.UsageError(
                "A training file's state has a fixed size, and all of its outputs are scored. Give "
                'each window along time padding="causal", and causal attention a window.'
            )

    def graph(self, whole: Graph) -> Graph:
        """Return the graph that a trainer differentiates, with nodes added that carry state."""
        return attrs.evolve(whole, nodes=self._nodes)

    def open(self, forward: Forward, graph: Graph) -> None:
        """Give each block of state an input, before any node is written."""
        forward.stateful = self.stateful
        require_whole_hops(forward, self.plan)
        for node in (node for node in graph.nodes if node.name in self.stateful):
            for role, spec in forward.specs.site(node, forward.dtype, stateful=True).state.items():
                if (key := node.state_key(role)) in self._names:
                    continue
                if any(not isinstance(size, int) for size in spec.shape[1:]):
                    raise tl.UsageError(
                        f"The state {key!r} has the shape {spec.shape}, but in a training file "
                        "only its first axis can be free. Fix the others with set_input_shapes."
                    )
                name = self._names[key] = forward.draft.fresh(key)
                self.starts[name] = np.zeros((1, *spec.shape[1:]), forward.dtype)
                export = forward.export(name)
                rows = export.add("Expand", name, shape_vector(export, spec.shape))
                forward.state[key] = forward.given(rows, spec)
        if not self._names and self.plan.is_plain:
            raise tl.UsageError("state=True needs a layer that carries state, but there is none.")

    def guarded(self, forward: Forward, outcome: Outcome) -> Outcome:
        """Return an outcome whose loss shows a NaN that has so far reached only the state."""
        size = total_of(abs(Tracer(block)) for block in forward.next_state.values())
        return outcome._replace(loss=xp.where(xp.isnan(size), size, outcome.loss))

    def outputs(self, forward: Forward, outcome: Outcome) -> dict[str, Expression]:
        """Return the predictions, from before the update, and the state for the next window.

        As in a trainer, a window that is not finite leaves the state as it was.
        """
        outputs = {name: forward.expression(k) for name, k in self.plan.graph.outputs.items()}
        is_finite = xp.isfinite(outcome.loss + outcome.square_norm)
        for key, block in forward.next_state.items():
            chosen = xp.where(is_finite, Tracer(block), Tracer(forward.state[key]))
            outputs[f"{self._names[key]}.next"] = chosen.expression
        return outputs
