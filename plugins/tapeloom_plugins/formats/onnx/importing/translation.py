"""Turning an ONNX graph into layers, node by node, and collecting everything that is wrong."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import onnx

import tapeloom as tl
from tapeloom.extend import Names, Node, registry
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results, UnknownValueError
from tapeloom_plugins.formats.onnx.importing.reading import declared_type, to_array
from tapeloom_plugins.formats.onnx.importing.scopes import make_names_distinct
from tapeloom_plugins.formats.onnx.importing.values import Values
from tapeloom_plugins.formats.onnx.protos import graphs_in, names_read
from tapeloom_plugins.layers.control.body import Nesting

OLDEST_OPSET, NEWEST_OPSET = 7, 29
_STANDARD = ("", "ai.onnx")
_LITERALS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
Converter = Callable[[Operator], Results]


class Inner(NamedTuple):
    """A translated branch or loop body.

    Attributes:
        nodes: They may read values from outside.
        results: The values behind its outputs.
        specs: Of those, where they are known.
    """

    nodes: list[Node]
    results: list[str]
    specs: list[tl.Spec | None]


class ScopedOperator(Operator):
    """An operator with the translation that it is part of, for those that hold graphs.

    Attributes:
        unranked: The positions of outputs whose number of axes only a binding can tell.
    """

    scope: "Translation"
    unranked: Collection[int] = ()

    def flush(self) -> None:
        """Put the nodes so far into the graph, so that their values can be asked about."""
        nodes, self.nodes = self.nodes, []
        for node in nodes:
            try:
                self.scope.values.follow(node, must_run=not self.scope.depth)
            except tl.UsageError as error:
                raise tl.UsageError(str(error).removeprefix(f"{node} ")) from None
            self.scope.nodes.append(node)


class Translation:
    """One ONNX file turned into layers. They make a whole graph only if there are no `problems`.

    Attributes:
        inputs: The graph's inputs that have no initializer.
        stored: Initializers and Constant nodes, by name.
        nodes: Each has the name of its ONNX node, or `name.part` if that became several.
        outputs: The value behind each output.
        missing: The values that could not be translated.
        problems: One sentence each.
        values: What is known about each value.
        read: The values that something reads.
        depth: How many branches and bodies hold the present node, which then need not run.
        makers: The type of the ONNX node that gives each value.
    """

    def __init__(self, proto: onnx.ModelProto) -> None:
        make_names_distinct(graph := proto.graph)
        every_node = [node for each in graphs_in(graph) for node in each.node]
        self.makers = {name: _key(node) for node in every_node for name in node.output}
        self.nodes: list[Node] = []
        self.stored: dict[str, tl.Array] = {}
        self.missing: set[str] = set()
        self.problems: list[str] = []
        self._aliases: dict[str, str] = {}
        self._opsets = {_domain(entry.domain): entry.version for entry in proto.opset_import}
        self.read = {name for node in graph.node for name in names_read(node)}
        self.read.update(output.name for output in graph.output)
        self._names = Names([*self.read, *self.makers])
        for each in graphs_in(graph):
            self._names.taken.update(x.name for x in (*each.node, *each.input, *each.initializer))
        self._node_names: set[str] = set()
        self._converters: dict[str, tuple[Converter, bool]] = {}
        self.depth = 0

        for each in graphs_in(graph):
            self._read_tensors(each)
        self.inputs = self._read_inputs(graph)
        self.values = Values(proto, self.inputs, self.stored, self.dtype)
        self._given = {*self.stored, *self.missing, *(source.name for source in self.inputs)}
        self.inline(graph.node, ())
        self.outputs = {out.name: self._aliases.get(out.name, out.name) for out in graph.output}
        for name in self.outputs.keys() - self._given:
            self.problems.append(f"No node gives the output {name!r}.")
            self.missing.add(name)
        for output in graph.output:
            if output.type.sequence_type.elem_type.HasField("tensor_type"):
                self.problems.append(f"The output {output.name!r} is a list. Stack its entries.")

    def inline(self, nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]) -> list[str]:
        """Translate nodes into the present graph, and return the values behind `outputs`."""
        for node in nodes:
            if _key(node) != "Constant":
                self._translate(node)
        results = [self._aliases.get(name, name) for name in outputs]
        if undefined := [name for name in outputs if name not in self._given]:
            raise tl.UsageError(f"has a graph in which nothing gives {undefined}.")
        if self.missing.intersection(results):
            raise UnknownValueError("holds a node that is unsupported.")
        return results

    def subgraph(
        self,
        nodes: Iterable[onnx.NodeProto],
        outputs: Sequence[str],
        given: Mapping[str, tl.Spec | None],
        aliases: Mapping[str, str],
    ) -> Inner:
        """Translate a branch or a body into nodes of its own.

        Each of its inputs is either `given`, with its spec, or an alias of a value from outside.
        """
        outer, self.nodes, self.depth = self.nodes, [], self.depth + 1
        self._given.update(given, aliases)
        self._aliases.update(aliases)
        try:
            with self.values.inside(given):
                results = self.inline(nodes, outputs)
                return Inner(self.nodes, results, list(map(self.values.specs.get, results)))
        finally:
            self.nodes, self.depth = outer, self.depth - 1

    @contextlib.contextmanager
    def _reporting(self, subject: str, *values: str) -> Iterator[None]:
        try:
            yield
        except tl.UsageError as error:
            self.problems.append(f"{subject} {error}")
            self.missing.update(values)

    def _read_tensors(self, graph: onnx.GraphProto) -> None:
        """Fill `stored`."""
        for tensor in graph.initializer:
            with self._reporting(f"The initializer {tensor.name!r}", tensor.name):
                self.stored[tensor.name] = to_array(tensor)
        for sparse in graph.sparse_initializer:
            with self._reporting(f"The initializer {sparse.values.name!r}", sparse.values.name):
                raise tl.UsageError("is sparse, which is unsupported.")
        for node in graph.node:
            if _key(node) == "Constant":
                with self._reporting(f"The constant {', '.join(node.output)!r}", *node.output):
                    self.stored[node.output[0]] = _constant(node)

    def _read_inputs(self, graph: onnx.GraphProto) -> list[tl.Input]:
        """Return the inputs, and set `dtype` by the largest float tensor or else the first."""
        declared = {}
        for info in graph.input:
            if info.name not in self.stored and info.name not in self.missing:
                with self._reporting(f"The input {info.name!r}", info.name):
                    dtype, shape = declared_type(info)
                    if shape is None:
                        raise tl.UsageError("declares no shape. Export it with its number of axes.")
                    declared[info.name] = dtype, shape
        dtypes = [array.dtype for array in sorted(self.stored.values(), key=lambda a: -a.size)]
        dtypes += [dtype for dtype, _ in declared.values()]
        self.dtype = next((dtype for dtype in dtypes if dtype.kind == "f"), np.dtype("float32"))
        return [
            tl.Input(name, shape, None if dtype == self.dtype else dtype)
            for name, (dtype, shape) in declared.items()
        ]

    def _translate(self, proto: onnx.NodeProto) -> None:
        name = proto.name or next(filter(None, proto.output), proto.op_type)
        name = self.fresh(name) if name in self._node_names else name
        self._node_names.add(name)
        inputs = [self._aliases.get(given, given) or None for given in proto.input]
        undefined = [given for given in proto.input if given and given not in self._given]
        self._given.update(proto.output)
        for output in proto.output:  # A loop's body may be translated again, assuming less.
            self._aliases.pop(output, None)
            self.missing.discard(output)
        is_copy = _key(proto) == "Identity" and len(inputs) == 1 and inputs[0] and not undefined
        if is_copy and (self.depth or inputs[0] in self.stored):
            self._aliases.update(dict.fromkeys(proto.output, str(inputs[0])))
            return
        opset = self._opsets.get(_domain(proto.domain), 0)
        part = functools.partial(self.fresh, name)
        operator = ScopedOperator(proto, inputs, opset, self.read, self.values, part)
        operator.scope = self
        subject = f"{name} ({_key(proto)})"
        with self._reporting(subject, *proto.output):
            if undefined:
                raise tl.UsageError(f"reads {undefined}, which nothing before it gives.")
            self._convert(proto, operator, name)
        self.problems += [f"{subject} {problem}" for problem in operator.problems]

    def _convert(self, proto: onnx.NodeProto, operator: ScopedOperator, name: str) -> None:
        if (key := _key(proto)) not in self._converters:
            self._converters[key] = _converter(key)
        converter, built_in = self._converters[key]
        if built_in and proto.domain in _STANDARD:
            _check_version(proto, operator.opset)
        try:
            found = converter(operator)
            results = [
                *map(operator.name, [found] if isinstance(found, str | tl.Tensor) else found)
            ]
        except UnknownValueError:
            if not self.missing:  # Otherwise it only follows from a problem that is listed.
                raise
            self.missing.update(proto.output)
            return
        except tl.UsageError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            raise tl.UsageError(f"is malformed ({type(error).__name__}: {error}).") from error
        for attribute in sorted(operator.unread):
            operator.refuse(f"the attribute {attribute!r}")
        given = {at: value for at, value in enumerate(results) if value is not None}
        for position in sorted(operator.used - given.keys()):
            operator.refuse(f"its output number {position + 1}, {proto.output[position]!r}")
            self.missing.add(proto.output[position])
        made = {value for node in operator.nodes for value in node.outputs}
        renamed: dict[str, str] = {}
        for position, output in enumerate(proto.output):
            if output and (value := given.get(position)):
                if value in made and value not in renamed:
                    renamed[value] = output
                else:
                    self._aliases[output] = renamed.get(value, value)
        for node in _named(operator.nodes, name, renamed):
            try:
                self.values.follow(node, must_run=not self.depth)
            except tl.UsageError as error:
                operator.problems.append(str(error).removeprefix(f"{node} "))
            self.nodes.append(node)
        for position in operator.unranked:
            self.values.specs.pop(proto.output[position], None)

    def fresh(self, *parts: str) -> str:
        """Return a name that nothing else has."""
        return self._names.fresh(".".join(parts))


def _named(nodes: list[Node], name: str, renamed: dict[str, str]) -> Iterator[Node]:
    """Give the file's names to an operator's outputs, and to the node that all of them pass."""
    cells = [node for node in nodes if isinstance(node.layer, tl.Cell | Nesting)]
    givers = [node for node in nodes if next(iter(renamed), None) in node.outputs]
    main = next(iter(cells + givers), None)
    for node in nodes:
        yield attrs.evolve(
            node,
            name=name if node is main else node.name,
            inputs=tuple(value and renamed.get(value, value) for value in node.inputs),
            outputs=tuple(renamed.get(value, value) for value in node.outputs),
            parameters={
                role: attrs.evolve(use, name=renamed.get(use.name, use.name))
                for role, use in node.parameters.items()
            },
        )


def _domain(name: str) -> str:
    return "" if name in _STANDARD else name


def _key(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def _constant(node: onnx.NodeProto) -> tl.Array:
    names = [attribute.name for attribute in node.attribute]
    if len(node.output) != 1 or len(names) != 1 or names[0] not in ("value", *_LITERALS):
        raise tl.UsageError(f"uses the attributes {names}, which is unsupported.")
    if names == ["value"]:
        return to_array(node.attribute[0].t)
    return np.array(onnx.helper.get_attribute_value(node.attribute[0]), _LITERALS[names[0]])


def _converter(key: str) -> tuple[Converter, bool]:
    """Return an operator's function, and whether it is built in."""
    entry = next((e for e in registry.entries("onnx_operators") if e.name == key), None)
    if entry is None:
        raise tl.UsageError("is an unsupported operator.")
    return registry.find("onnx_operators", key), entry.provider == "tapeloom"


def _check_version(node: onnx.NodeProto, opset: int) -> None:
    """Refuse a form of a standard operator that the built-in converters were not written for."""
    nearest = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
    try:
        schema, known = (onnx.defs.get_schema(node.op_type, n) for n in (opset, nearest))
    except onnx.defs.SchemaError:
        raise tl.UsageError(f"does not exist in opset {opset}.") from None
    if opset > onnx.defs.onnx_opset_version():
        raise tl.UsageError(f"is from opset {opset}. Upgrade the onnx package to read it.")
    if schema.since_version != known.since_version:
        raise tl.UsageError(
            f"is from opset {opset}, outside the supported {OLDEST_OPSET} to {NEWEST_OPSET}. "
            "Convert the file with onnx.version_converter."
        )
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise tl.UsageError(f"cannot have {len(node.input)} inputs in opset {opset}.")
