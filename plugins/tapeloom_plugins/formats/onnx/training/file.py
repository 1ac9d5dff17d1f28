"""Putting a training file together, from a saved trainer."""

import functools
from collections.abc import Mapping

import onnx
from onnx import helper, numpy_helper

import tapeloom as tl
from tapeloom.extend import take_snapshot
from tapeloom.internal import trainer_from_snapshot, training_graph
from tapeloom_plugins.formats.onnx.exporting.model import checked_model, exported_graph
from tapeloom_plugins.formats.onnx.exporting.writing import OPSET, declare
from tapeloom_plugins.formats.onnx.training.defaults import add_optional_inputs
from tapeloom_plugins.formats.onnx.training.feeds import leaving_out, with_feeds
from tapeloom_plugins.formats.onnx.training.passes import Passes
from tapeloom_plugins.formats.onnx.training.updating import Outcome, State, Step
from tapeloom_plugins.formats.onnx.training.values import needed, reads


def export_training(snapshot: tl.Snapshot, kind: str, example: tl.Batch | None) -> onnx.ModelProto:
    """Return the file of a `kind`, `"train_step"` or `"gradients"`, for a saved trainer."""
    if "trainer" not in snapshot:
        raise tl.UsageError(
            f"graph={kind!r} needs a loss and an optimizer, but this is only a model. Save a "
            "Trainer, or convert a run folder or one of its checkpoints."
        )
    # Nothing will run here, so it is no matter where the run began.
    run: dict[str, object] = snapshot["trainer"] | {"environment": {}}
    trainer = trainer_from_snapshot(snapshot | {"trainer": run}, backend="numpy")
    graph, selection = training_graph(trainer)
    graph = exported_graph(with_feeds(graph, trainer, example))
    graph = leaving_out(graph, trainer, selection.statistics)
    passes = Passes(graph, trainer.model.dtype, selection.statistics, selection.stopped)
    if trainer.model.precision == "mixed":
        passes.problems["The model"] = (
            "has precision='mixed', which cannot be written. "
            "Use load_trainer(path, precision='float32')."
        )
    passes.forward()
    outcome = _differentiate(passes, trainer, selection.trained)

    weights = trainer.parameters.on_host()
    changing = [*selection.trained, *passes.updates]
    state = State(passes.draft.fresh, {name: weights[name] for name in changing})
    outputs = {"loss": (outcome.loss, trainer.model.dtype, tuple[int, ...]())}
    if kind == "train_step":
        Step(passes, state, trainer, take_snapshot(trainer)).write(outcome)
    else:
        state.following |= passes.updates
        for name, gradient in outcome.gradients.items():
            outputs[f"{name}::grad"] = gradient, weights[name].dtype, weights[name].shape
    if passes.problems:
        listed = "".join(f"\n  {place} {reason}" for place, reason in passes.problems.items())
        raise tl.UsageError(f"Cannot write graph={kind!r}:{listed}")
    for name, array in state.defaults.items():
        if name in state.following:
            outputs[f"{name}.next"] = state.following[name], array.dtype, array.shape
    return _assemble(passes, outputs, state.defaults, weights)


def _differentiate(passes: Passes, trainer: tl.Trainer, trained: list[str]) -> Outcome:
    add, seeds, parts, weights = passes.export("loss").add, dict[str, str](), [], []
    for name, term in trainer.losses.items():
        total = passes.totals[f"loss of {name}"]
        factor = passes.export("loss").constant(term.scale)
        if term.loss.reduction == "mean":
            factor = add(
                "Where", add("Greater", total.weight, 0), add("Div", factor, total.weight), 0
            )
        seeds[total.sum] = factor
        parts.append(add("Mul", total.sum, factor))
        weights.append(total.weight)
    loss = functools.reduce(functools.partial(add, "Add"), parts)
    return Outcome(loss, weights, passes.backward(seeds, trained))


def _assemble(
    passes: Passes,
    outputs: Mapping[str, tuple[str, object, tl.Shape]],
    defaults: Mapping[str, tl.Array],
    weights: Mapping[str, tl.Array],
) -> onnx.ModelProto:
    """Return the file. `outputs` has the value, dtype and shape behind each public name."""
    draft, declared = passes.draft, []
    for stem, (value, dtype, shape) in outputs.items():
        declared.append(declare(name := draft.fresh(stem), dtype, shape))
        draft.nodes.append(helper.make_node("Identity", [value], [name], f"{name}/output"))
    nodes = needed(draft.nodes, (output.name for output in declared))
    read = {name for node in nodes for name in reads(node)} - defaults.keys()
    arrays = {name: array for name, array in weights.items() if name in read}
    if (
        sum(array.nbytes for array in (*arrays.values(), *defaults.values()))
        >= onnx.checker.MAXIMUM_PROTOBUF
    ):
        raise tl.UsageError("An ONNX file holds less than 2 GB of weights and optimizer state.")
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "tapeloom", passes.inputs, declared, initializers)
    add_optional_inputs(graph, defaults, draft.fresh)
    return checked_model(graph, {"": OPSET})
