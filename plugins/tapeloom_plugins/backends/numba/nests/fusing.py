"""Which values get a nest, and which nests are one. Any other value is computed where read."""

import collections
import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.expressions import Expression
from tapeloom_plugins.formulas.through_time import COSTLY

REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum"}
VIEWS = frozenset({"broadcast", "reshape", "transpose", "slice", "windows"})
_ON_BUFFERS = {"scan", "product", "pack"}
_OWN_NESTS = {*REDUCTIONS, *_ON_BUFFERS, *scans.RESULTS, "concatenate", "scatter", "latest"}
_DEEPEST = 40  # Operations inside each other. Emitting them recurses.


class Job(NamedTuple):
    """The writing of `value`, from the element `first` on, to its `owner`.

    That is the value itself, the concatenation that it is a part of, or the number of a copy.
    """

    value: Expression
    owner: Expression | int
    first: int = 0

    @property
    def shape(self) -> tl.Shape:
        """The shape of the array that is written."""
        return (self.value if isinstance(self.owner, int) else self.owner).shape


@attrs.define
class Nest:
    """Jobs that share their loops. Each reads the earlier ones' values only at its own position.

    Attributes:
        is_map: Whether its values are computed element by element. If not, it has one job.
        unwritten: Its values that nothing else reads, which therefore need no memory.
        ending: The values whose memory is free afterwards.
    """

    is_map: bool
    jobs: list[Job] = attrs.Factory(list)
    unwritten: set[Expression] = attrs.Factory(set)
    ending: list[Expression] = attrs.Factory(list)


class Schedule:
    """The nests, in running order, for some values.

    Args:
        kept: Those that need memory which lasts.
        copies: Those that are to be written elsewhere.
        given: What is in memory already.
        family: Gives equal keys to jobs that may share their loops, and None to one that may not.

    Attributes:
        aliases: The stored values that are a run of their operand's memory.
    """

    def __init__(
        self,
        kept: Sequence[Expression],
        copies: Sequence[Expression],
        given: Container[Expression],
        family: Callable[[Job], Hashable],
    ) -> None:
        roots = [*kept, *copies]
        nodes = scans.with_results(roots, scans.results_in(roots, given), given)
        self._given, self._stored, self.aliases = given, set(kept), set[Expression]()
        self._choose_stored(nodes, roots)
        jobs = [job for node in nodes if node in self._stored for job in _jobs_of(node)]
        self.nests: list[Nest] = []
        made: dict[Expression | int, int] = {}  # The nest that completes each.
        last_read, latest = dict[Expression, int](), dict[Hashable, int]()
        for job in [*jobs, *(Job(x, at) for at, x in enumerate(copies))]:
            sources = list(self._read_by(job))
            is_map = job.owner is not job.value or self._is_mapped(job.value)
            key = family(job) if is_map else None
            at = latest.get(key, -1)
            if at < max((made[x] + (not is_aligned) for x, is_aligned in sources), default=0):
                at = len(self.nests)
                self.nests.append(Nest(is_map))
                latest |= {} if key is None else {key: at}
            self.nests[at].jobs.append(job)
            made[job.owner] = max(at, made.get(job.owner, 0))
            last_read |= {x: max(at, last_read.get(x, 0)) for x, _ in sources}
        lasting = {source for x in kept for source, _ in self._sources(x, True)}
        for x, at in last_read.items():
            if x not in lasting and x not in self.aliases and x.operation != "scan":
                nest = self.nests[at]
                (nest.unwritten.add if at == made[x] else nest.ending.append)(x)

    def _choose_stored(self, nodes: Sequence[Expression], roots: Iterable[Expression]) -> None:
        stored = self._stored
        reads, depths = collections.Counter(roots), collections.Counter[Expression]()
        for node in reversed(nodes):
            name, is_view = node.operation, node.operation in VIEWS
            is_repeated = reads[node] > 1 or depths[node] > _DEEPEST
            is_table = name == "constant" and node.number is None
            if name in _OWN_NESTS or is_table or (is_repeated and node.operands and not is_view):
                stored.add(node)
            if node in stored and is_run(node):
                self.aliases.add(node)
            is_flat = name == "reshape" and groups(node.operands[0].shape, node.shape) is None
            if node in self.aliases or is_flat or name in _ON_BUFFERS:
                stored.update(node.operands)
            for at, operand in enumerate(node.operands):
                times = reads[node] if is_view and node not in stored else 1
                reads[operand] += times * (1 + _repeats(node, at))
                depths[operand] = max(depths[operand], 1 + depths[node] * (node not in stored))

    def _is_mapped(self, x: Expression) -> bool:
        return x not in self.aliases and x.operation not in (*_OWN_NESTS, "constant")

    def _read_by(self, job: Job) -> Iterator[tuple[Expression, bool]]:
        if job.owner is job.value:
            return self._beneath(job.value, self._is_mapped(job.value))
        return self._sources(job.value, True)

    def _sources(self, x: Expression, is_aligned: bool) -> Iterator[tuple[Expression, bool]]:
        """Yield the stored values that reading `x` reads, and whether at its own position."""
        if x in self._given:
            return
        if x in self._stored:
            yield x, is_aligned and self._is_mapped(x)
        if x in self.aliases or x not in self._stored:
            yield from self._beneath(x, is_aligned and x not in self.aliases)

    def _beneath(self, x: Expression, is_aligned: bool) -> Iterator[tuple[Expression, bool]]:
        is_aligned &= x.operation in operations.ELEMENTWISE or x.operation == "reshape"
        for operand in x.operands:
            is_alike = squeezed(operand.shape) == squeezed(x.shape)
            yield from self._sources(operand, is_aligned and is_alike)


def _jobs_of(node: Expression) -> list[Job]:
    if node.operation != "concatenate":
        return [Job(node, node)]
    after = math.prod(node.shape[node.setting + 1 :])
    return [Job(x, node, edge * after) for x, edge in zip(node.operands, node.edges, strict=False)]


def squeezed(shape: tl.Shape) -> tl.Shape:
    """Return a shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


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
