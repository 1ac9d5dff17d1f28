"""Merging the parts of a ragged batch into padded ones, for the objectives that allow it."""

import weakref
from collections.abc import Sequence

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import conditions, free_specs, sizes
from tapeloom.internal import Binder, Objective, Runner, Shard
from tapeloom_plugins.formulas.contracts import is_built_in
from tapeloom_plugins.training.masking.padding import Extent, Feed, Padder, UnpaddableError

_LEAST_REAL = 0.4  # The share of a padded part's steps. It bounds the waste of time and memory.
_SIZE_BITS = 4  # Lengths are rounded up to so many leading bits, so that few need binding.
_BY_ITEM = ("BinaryCrossEntropy", "CrossEntropy", "Huber", "MAE", "MSE")

_known: "weakref.WeakKeyDictionary[Runner, Padded | None]" = weakref.WeakKeyDictionary()


def padded_for(runner: Runner) -> "Padded | None":
    """Return a runner's objective for padded rows, or None if padding might change its results."""
    if runner not in _known:
        try:
            _known[runner] = Padded(runner)
        except (UnpaddableError, tl.UsageError, conditions.FreeSizeError):
            _known[runner] = None
    return _known[runner]


class Padded:
    """An objective whose graph has more inputs, which say where the rows end."""

    def __init__(self, runner: Runner) -> None:
        objective, graph = runner.objective, runner.objective.graph
        self._objective, sources = objective, objective.model_graph.inputs
        losses = [node for node in graph.nodes if isinstance(node.layer, tl.Loss)]
        read = {name for node in losses for name in node.reads()} | {*graph.outputs.values()}
        read -= {*(s.name for s in graph.inputs[len(sources) :]), *(n.outputs[0] for n in losses)}
        body = attrs.evolve(graph, outputs={name: name for name in read}).pruned()
        body = attrs.evolve(body, inputs=sources)
        specs = free_specs(body, runner.model.dtype)
        axes = sizes.free_axes(size for source in sources for size in specs[source.name].shape)
        if len(axes) != 2 or any(objective.axes) or len(losses) != len(objective.losses):
            raise UnpaddableError
        batched = [s for s, axis in zip(sources, objective.axes, strict=False) if axis == 0]
        batch: object = specs[batched[0].name].shape[0] if batched else None
        if not isinstance(batch, sizes.Size):
            raise UnpaddableError
        self._time = next(axis for axis in axes if axis != batch)
        padder, statistics = Padder(specs, batch, self._time), runner.buffers.statistics
        nodes = [
            new
            for node in body.nodes
            for new in padder.rewritten(node, updating=any(k in statistics for k in node.reads()))
        ]
        self._lengths = {extent.length for extent in padder.extents.values()}
        self._extents = [padder.extents.get(source.name) for source in sources]
        self._masks: dict[int, Extent] = {}
        self._fillings: dict[int, int] = {}
        for (name, loss), node in zip(objective.losses.items(), losses, strict=True):
            at, extent = objective.target_position(name), padder.extents.get(node.inputs[0])
            if (filling := getattr(loss, "target_padding", None)) is not None:
                self._fillings[at] = filling
            if extent or objective.predictions[name] in padder.extents:
                self._masks[at + 2] = _checked_scoring(objective, name, extent)
            self._extents += [None if at in self._fillings else extent, None, None]
        self._feeds, added = list(padder.feeds), (tl.Input(k, None) for k in padder.feeds.values())
        self.binder = Binder(
            attrs.evolve(graph, inputs=(*graph.inputs, *added), nodes=(*nodes, *losses)),
            runner.buffers,
            runner.model.backend,
            attrs.evolve(runner.for_parts.mode, scored=(), follows_masks=False),
        )

    def merged(self, parts: Sequence[Shard]) -> list[Shard]:
        """Merge parts that have one length each, or raise `UnpaddableError`."""
        first, extent = next((at, each) for at, each in enumerate(self._extents) if each)
        if any(np.ndim(part.arrays[first]) != extent.ndim for part in parts):
            raise UnpaddableError
        groups, rows, real = list[list[tuple[int, Shard]]](), 0, 0
        lengths = (part.arrays[first].shape[extent.axis] for part in parts)
        for length, part in sorted(zip(lengths, parts, strict=True), key=lambda pair: -pair[0]):
            rows, real = rows + len(part.numbers), real + length * len(part.numbers)
            if not groups or real < _LEAST_REAL * rows * groups[-1][0][0]:
                groups.append([])
                rows, real = len(part.numbers), length * len(part.numbers)
            groups[-1].append((length, part))
        return [self._joined(*zip(*group, strict=True)) for group in groups]

    def _joined(self, lengths: Sequence[int], parts: Sequence[Shard]) -> Shard:
        step = 2 ** max(0, lengths[0].bit_length() - _SIZE_BITS)
        given = np.repeat(lengths, [len(part.numbers) for part in parts])
        given = np.append(given, -(-lengths[0] // step) * step)
        # For each length in the graph, that of each row and then the padded one.
        found = {size: sizes.evaluate(size, {self._time: given}) for size in self._lengths}
        if any(each.min() < 1 or each.max() > each[-1] for each in found.values()):
            raise UnpaddableError

        def array_of(feed: Feed) -> tl.Array:
            each = found[feed.extent.length]
            return feed.array(each[:-1], int(each[-1]))

        arrays, first_feed = list[tl.Array | None](), len(self._objective.model_graph.inputs)
        for at, column in enumerate(zip(*(part.arrays for part in parts), strict=True)):
            is_weighting = at >= first_feed and (at - first_feed) % 3 > 0
            if is_weighting and any(a is not None and (a.ndim > 1 or not a.all()) for a in column):
                raise UnpaddableError  # What these leave out must be followed through the graph.
            if extent := self._masks.get(at):
                if any(array is not None for array in column):
                    raise UnpaddableError
                mask = array_of(Feed(extent._replace(ndim=extent.axis + 1), "booleans"))
                target = arrays[at - 2]
                assert target is not None
                leading = (len(mask), *target.shape[1 : extent.axis], mask.shape[-1])
                arrays.append(np.broadcast_to(mask, leading))
            elif is_weighting and any(a is None for a in column):
                arrays.append(None)
            elif column[0] is None or self._objective.axes[at] is None:
                arrays.append(column[0])
            elif extent := self._extents[at]:
                arrays.append(_repeating_ends(column, extent.axis, found[extent.length]))
            else:
                arrays.append(_stacked(column, self._fillings.get(at)))
        numbers = [number for part in parts for number in part.numbers]
        return Shard([*arrays, *map(array_of, self._feeds)], numbers=numbers)


def _checked_scoring(objective: Objective, name: str, extent: Extent | None) -> Extent:
    """Return a prediction's extent, if a mask keeps its padding from its loss and its metrics."""
    loss, metrics = type(objective.losses[name]), objective.metrics.get(name, {}).values()
    if extent is None or extent.batch_axis:
        raise UnpaddableError
    if loss is tl.losses.CTC and extent.axis == 1 and not metrics:
        return extent
    takes_last_axis = metrics or loss is tl.losses.CrossEntropy
    if (
        loss not in (getattr(tl.losses, each) for each in _BY_ITEM)
        or (takes_last_axis and extent.axis == extent.ndim - 1)
        or not all(is_built_in(type(each)) for each in metrics)
    ):
        raise UnpaddableError
    return extent


def _repeating_ends(arrays: Sequence[tl.Array], axis: int, lengths: tl.Array) -> tl.Array:
    """Join arrays, each padded with its last step, which is a valid input if the others are."""
    if arrays[0].ndim <= axis:
        raise UnpaddableError
    shape = [len(lengths) - 1, *arrays[0].shape[1:]]
    shape[axis] = lengths[-1]
    joined, start = np.empty(shape, np.result_type(*{array.dtype for array in arrays})), 0
    for array in arrays:
        rows, length = joined[start : start + len(array)].swapaxes(axis, -1), lengths[start]
        if array.ndim != joined.ndim or array.swapaxes(axis, -1).shape != rows[..., :length].shape:
            raise UnpaddableError
        rows[..., :length] = array.swapaxes(axis, -1)
        rows[..., length:] = rows[..., length - 1 : length]
        start += len(array)
    return joined


def _stacked(arrays: Sequence[tl.Array], filling: int | None) -> tl.Array:
    """Join arrays by their rows. With a `filling`, they are labels and may differ in number."""
    if filling is not None and all(array.ndim == 2 for array in arrays):
        most = max(array.shape[1] for array in arrays)
        fillings = (np.full((len(a), most - a.shape[1]), filling) for a in arrays)
        arrays = [np.hstack(pair) for pair in zip(arrays, fillings, strict=True)]
    if len({array.shape[1:] for array in arrays}) > 1:
        raise UnpaddableError
    return np.concatenate(arrays)
