"""Where the time of a model's pass goes, node by node."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Profile
from tapeloom.internal import Binder, Buffers, Data, Mode, NodeTime, state_of


def _time_passes(binder: Binder, arrays: Sequence[tl.Array], repeats: int) -> Profile:
    """Run a pass `repeats` times, after one to warm up, with a clock round each node."""
    backend, binding = binder.backend, binder.bind(arrays)
    marker = backend.zeros(1, "uint8")
    passes: Sequence[Sequence[tuple[tl.Call | None, Callable[[], object]]]]
    passes = binding.forward_steps, binding.backward_steps
    seconds = {call: np.zeros((1 + repeats, len(passes))) for call in binding.calls}
    with backend.running():
        binding.load(arrays, padded=bool(binder.mode.scored))
        binding.forward()  # This names the node in an error about the inputs.
        for turn, phase in itertools.product(range(1 + repeats), range(len(passes))):
            if phase == 0:
                binding.load(arrays, padded=bool(binder.mode.scored))
            else:
                for seed in binding.seeds.values():
                    seed.fill(1)
            owner = None
            for call, step in passes[phase]:
                start, owner = time.perf_counter(), call or owner  # Merges follow their node.
                step()
                backend.download(marker)  # A device works on its own until it is waited for.
                if owner is not None:
                    seconds[owner][turn, phase] += time.perf_counter() - start
    rows = []
    for call, times in seconds.items():
        node, (forward, backward) = call.site.node, np.median(times[1:], axis=0).tolist()
        reason = backend.why_no_kernel(call.site)
        rows.append(NodeTime(node.name, type(node.layer).__name__, forward, backward, reason))
    rows.sort(key=lambda row: -row.forward - row.backward)
    given = zip(binder.graph.inputs, arrays, strict=True)
    shapes = {source.name: array.shape for source, array in given if source.shape is not None}
    return Profile(tuple(rows), shapes, backend.name)


def time_nodes(
    model: tl.Model,
    inputs: Data,
    targets: Data | None,
    training: bool,
    loss: Any,
    optimizer: tl.Optimizer | str,
    repeats: int,
) -> Profile:
    """Time a prediction's nodes or, on a copy of the model, those of a step and its optimizer."""
    if not training:
        binder = Binder(model.graph, Buffers.of(model.parameters), model.backend, Mode())
        return _time_passes(binder, model.graph.arrange(inputs), repeats)
    if loss is None:
        loss, targets = _usual_losses(model, inputs, targets)
    trainer = tl.Trainer(model.clone(), loss, optimizer)
    state = state_of(trainer)
    runner, updater, backend = state.runner, state.updater, state.model.backend
    arrays = runner.objective.shard(tl.Batch(inputs, targets), trainer.strategy).arrays
    found, gradients = (
        _time_passes(runner.for_parts, arrays, repeats),
        runner.buffers.gradients.flat,
    )
    norm, seconds = backend.prepare_norm(gradients), []
    with backend.running():
        kept = gradients.copy()
        for _ in range(1 + repeats):
            gradients[...] = kept  # An optimizer may overwrite them.
            backend.download(gradients[:1])
            start = time.perf_counter()
            norm()
            updater.apply(1.0, 1.0)
            backend.download(gradients[:1])
            seconds.append(time.perf_counter() - start)
    reason = "" if hasattr(updater.groups["default"].apply, "program") else "it runs as written"
    update = NodeTime(
        "optimizer", type(trainer.optimizer).__name__, 0.0, float(np.median(seconds[1:])), reason
    )
    rows = sorted([*found.rows, update], key=lambda row: -row.forward - row.backward)
    return attrs.evolve(found, rows=tuple(rows))


def _usual_losses(model: tl.Model, inputs: Data, targets: Any) -> tuple[dict[str, str], Any]:
    """Return a loss and a target for each output that has one, or else for each of floats."""

    def named(data: Any) -> Mapping[str, Any]:
        return data if isinstance(data, Mapping) else dict.fromkeys(model.graph.outputs, data)

    if targets is None:
        outputs = named(model.predict(inputs)).items()
        targets = {name: np.zeros_like(array) for name, array in outputs if array.dtype.kind == "f"}
    kinds = {name: np.asarray(array).dtype.kind for name, array in named(targets).items()}
    return {
        name: "cross_entropy" if kind in "iu" else "mse" for name, kind in kinds.items()
    }, targets
