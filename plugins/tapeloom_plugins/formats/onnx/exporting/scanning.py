"""Writing a `scan` as ONNX's Scan."""

from collections.abc import Callable, Sequence

import onnx
from onnx import helper

from tapeloom_plugins.formats.onnx.exporting.writing import Export
from tapeloom_plugins.formulas.expressions import INTEGER, Expression, leaf
from tapeloom_plugins.formulas.scans import Recurrence


class Scan:
    """A Scan that gains an output whenever more is asked of it, as a gradient does afterwards.

    Args:
        node: Where to write, with the dtype of the model's floats.
        loop: What to write.
        operands: Their ONNX names, and last, if it has no sequence, that of the steps' numbers.
        translate: Writes expressions.
    """

    def __init__(
        self,
        node: Export,
        loop: Recurrence,
        operands: Sequence[str],
        translate: Callable[..., list[str]],
    ) -> None:
        self._step, self._translate, self._loop = node.inside(), translate, loop
        moving, count = [*loop.states, *loop.entries], len(loop.leaves)
        given, fixed = [*operands[: len(moving)], *operands[count:]], operands[len(moving) : count]
        moving += [leaf("number", (), INTEGER)] * (not loop.entries)
        self._names = {x: node.draft.fresh(f"{node.name}/now") for x in moving}
        inputs = [self._step.declared(name, x) for x, name in self._names.items()]
        self._names |= zip(loop.fixed, fixed, strict=True)
        name, sequences = node.draft.fresh(f"{node.name}/Scan"), len(moving) - len(loop.states)
        self._node = helper.make_node(
            "Scan",
            given,
            [],
            name,
            body=helper.make_graph([], f"{name}/step", inputs, []),
            num_scan_inputs=sequences,
            scan_input_directions=[int(loop.reverse)] * sequences,
        )
        node.draft.nodes.append(self._node)
        self._finals = list(map(self._output, loop.following))

    def result(self, x: Expression) -> str:
        """Return the name of a `final` or of `steps`."""
        if x.operation == "final":
            return self._finals[int(x.setting)]
        name, attributes = self._output(x.setting), self._node.attribute
        if attributes[-1].name != "scan_output_directions":
            attributes.add(name="scan_output_directions", type=onnx.AttributeProto.INTS)
        attributes[-1].ints.append(int(self._loop.reverse))
        return name

    def _output(self, x: Expression) -> str:
        name = self._step.add("Identity", *self._translate(self._step, [x], written=self._names))
        body = next(each.g for each in self._node.attribute if each.name == "body")
        body.output.append(self._step.declared(name, x))
        body.ClearField("node")  # A Scan among the earlier ones may have grown too.
        body.node.extend(self._step.draft.nodes)
        self._node.output.append(self._step.draft.fresh(self._node.name))
        return str(self._node.output[-1])
