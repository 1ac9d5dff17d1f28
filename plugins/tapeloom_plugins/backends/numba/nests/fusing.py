"""Which values get memory. Any other is computed inside the one nest that reads it."""

import collections
from collections.abc import Container, Iterable, Sequence

import attrs

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import scans
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.through_time import COSTLY

REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum"}
VIEWS = frozenset({"broadcast", "reshape", "transpose", "slice", "windows"})
_OWN_NESTS = {*REDUCTIONS, "concatenate", "scatter", "latest", "scan", *scans.RESULTS}
_DEEPEST = 40  # Operations inside each other. Emitting them recurses.


@attrs.frozen
class Schedule:
    """The values that have memory, in running order.

    Attributes:
        aliases: Those among them that are a run of their operand's memory.
        sources: For any value, the stored ones whose memory computing it reads.
    """

    stored: list[Expression]
    aliases: set[Expression]
    sources: dict[Expression, set[Expression]]

    @classmethod
    def of(
        cls, roots: Sequence[Expression], given: Container[Expression], kept: Iterable[Expression]
    ) -> "Schedule":
        """Schedule `roots`, of which `kept` need memory, down to what is `given` in memory."""
        nodes = scans.with_results(roots, scans.results_in(roots, given), given)
        stored, aliases = set(kept), set[Expression]()
        reads, depths = collections.Counter(roots), collections.Counter[Expression]()
        for node in reversed(nodes):
            name, is_view = node.operation, node.operation in VIEWS
            is_repeated = reads[node] > 1 or depths[node] > _DEEPEST
            is_table = name == "constant" and node.number is None
            if name in _OWN_NESTS or is_table or (is_repeated and node.operands and not is_view):
                stored.add(node)
            if node in stored and is_run(node):
                aliases.add(node)
            is_flat = name == "reshape" and groups(node.operands[0].shape, node.shape) is None
            if node in aliases or is_flat or name == "scan":
                stored.update(node.operands)
            for at, operand in enumerate(node.operands):
                times = reads[node] if is_view and node not in stored else 1
                reads[operand] += times * (1 + _repeats(node, at))
                depths[operand] = max(depths[operand], 1 + depths[node] * (node not in stored))
        sources: dict[Expression, set[Expression]] = {}
        for node in nodes:
            found = (
                sources.get(x, ()) if x not in stored or x in aliases else () for x in node.operands
            )
            sources[node] = {x for x in node.operands if x in stored}.union(*found)
        return cls([node for node in nodes if node in stored], aliases, sources)

    def last_reads(self, roots: Iterable[Expression]) -> dict[Expression, list[Expression]]:
        """Return, for each stored value, those whose own memory is free once it is computed."""
        readers = {x: node for node in self.stored for x in self.sources[node]}
        stored, lasting = set(self.stored), set(roots)
        for root in lasting - (stored - self.aliases):
            lasting |= self.sources.get(root, set())
        found: dict[Expression, list[Expression]] = {}
        for x in self.stored:
            if (
                x in readers
                and x not in lasting
                and x not in self.aliases
                and x.operation != "scan"
            ):
                found.setdefault(readers[x], []).append(x)
        return found


def _repeats(node: Expression, position: int) -> bool:
    """Whether computing all of a node may read an element of an operand more than once."""
    if node.operation in ("gather", "windows"):
        return not position or node.operands[position].size != node.size
    is_once = node.operation in _OWN_NESTS - {"scatter"} or node.operation == "slice"
    return not is_once and node.operands[position].size != node.size


def cost_of(node: Expression) -> int:
    """Estimate the instructions that one element of an operation takes."""
    return 20 if node.operation in COSTLY else 10 if node.operation == "gather" else 1


def is_run(node: Expression) -> bool:
    """Whether a node is a contiguous part of its operand."""
    if node.operation == "slice":
        before, axis = node.shape[: node.setting.axis], node.shape[node.setting.axis]
        return (node.setting.step in (None, 1) or axis == 1) and set(before) <= {1}
    return node.operation == "reshape"


def groups(old: tl.Shape, new: tl.Shape) -> list[range] | None:
    """Return the new axes that each old one is split into, or None if a reshape merges some."""
    found, first = [], 0
    for size in old:
        last, product = first, 1
        while product != size:
            if last == len(new) or sizes.lowest(product - size) > 0:
                return None
            product, last = product * new[last], last + 1
        found.append(range(first, last))
        first = last
    return found
