"""Putting a training file together, from a saved trainer."""

from collections.abc import Collection, Mapping, Sequence

import onnx
from onnx import numpy_helper

import tapeloom as tl
from tapeloom.internal import trainer_from_snapshot, training_graph
from tapeloom_plugins.formats.onnx.exporting.carrying import note_hop
from tapeloom_plugins.formats.onnx.exporting.model import checked_model, exported_graph
from tapeloom_plugins.formats.onnx.exporting.writing import OPSET, declare
from tapeloom_plugins.formats.onnx.protos import prune
from tapeloom_plugins.formats.onnx.training.bodies import ForwardWithBodies
from tapeloom_plugins.formats.onnx.training.carrying import Carrying
from tapeloom_plugins.formats.onnx.training.choices import with_plain_products, write_choices
from tapeloom_plugins.formats.onnx.training.defaults import add_optional_inputs
from tapeloom_plugins.formats.onnx.training.feeds import leaving_out, with_feeds
from tapeloom_plugins.formats.onnx.training.forward import Forward
from tapeloom_plugins.formats.onnx.training.updating import Outcome, State, Step, total_of
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import Expression, held_as
from tapeloom_plugins.formulas.library import xp
from tapeloom_plugins.formulas.tracer import Tracer, tracer


def export_training(
    snapshot: tl.Snapshot, kind: str, example: tl.Batch | None, *, state: bool = False
) -> onnx.ModelProto:
    """Return the file of a `kind`, `"train_step"` or `"gradients"`, for a saved trainer.

    With `state`, it carries recurrent state from batch to batch, and also gives its predictions.
    """
    if "trainer" not in snapshot:
        raise tl.UsageError(
            f"graph={kind!r} needs a loss and an optimizer, but this is only a model. Save a "
            "Trainer, or convert a run folder or one of its checkpoints."
        )
    # Nothing will run here, so it is no matter where the run began.
    run: dict[str, object] = snapshot["trainer"] | {"environment": {}}
    trainer = trainer_from_snapshot(snapshot | {"trainer": run}, backend="numpy")
    graph, selection = training_graph(trainer)
    carrying = Carrying(trainer) if state else None
    stateful = carrying.stateful if carrying else ()
    graph = exported_graph(
        with_feeds(carrying.graph(graph) if carrying else graph, trainer, example)
    )
    graph = leaving_out(graph, trainer, selection.statistics, stateful)
    forward = ForwardWithBodies(graph, trainer.model.dtype, selection.statistics)
    if trainer.model.precision == "mixed":
        forward.problems["The model"] = (
            "has precision='mixed', which cannot be written. "
            "Use load_trainer(path, precision='float32')."
        )
    if carrying:
        carrying.open(forward, graph)
    passing = [node for node in graph.nodes if node.name not in selection.stopped]
    forward.mark(passing, graph.outputs.values(), selection.trained)
    forward.run(graph.nodes)
    outcome = _differentiate(forward, trainer, selection.trained)
    outcome = carrying.guarded(forward, outcome) if carrying else outcome

    weights = trainer.parameters.on_host()
    held = State(forward, {k: weights[k] for k in (*selection.trained, *forward.updates)})
    outputs = {"loss": outcome.loss.expression}
    grads = {f"{name}::grad": each.expression for name, each in outcome.gradients.items()}
    if kind == "train_step":
        Step(forward, held, trainer).take(outcome)
    else:
        held.following, outputs = forward.updates, outputs | grads
    outputs |= {f"{k}.next": held.following[k] for k in held.defaults if k in held.following}
    starts = carrying.starts if carrying else {}
    outputs |= carrying.outputs(forward, outcome) if carrying and not forward.problems else {}
    if not forward.problems:
        with forward.noting("The gradient"):
            measured = [*grads.values(), outcome.square_norm.expression]
            write_choices(forward.export("gradient"), measured, forward.written)
            write_choices(forward.export("step"), list(outputs.values()), forward.written)
    if forward.problems:
        listed = "".join(f"\n  {place} {reason}" for place, reason in forward.problems.items())
        raise tl.UsageError(f"Cannot write graph={kind!r}:{listed}")
    proto = _assemble(forward, outputs, held.defaults | starts, weights, starts)
    note_hop(proto, carrying.plan.hop if carrying else 1)
    return proto


def _differentiate(forward: Forward, trainer: tl.Trainer, trained: Sequence[str]) -> Outcome:
    seeds, loss, weights = [], tracer(0.0), list[Tracer]()
    for name, term in trainer.losses.items():
        total, weight = Tracer(forward.expression(f"loss of {name}"))
        factor = tracer(float(term.scale))
        if term.loss.reduction == "mean":
            factor = xp.where(weight > 0, factor / weight, 0)
        seeds.append((total.expression, factor.expression))
        loss, weights = loss + total * factor, [*weights, weight]
    exact = list(map(Tracer, gradients(seeds, list(map(forward.expression, trained)))))
    exact.append(total_of(each * each for each in exact))
    # A product that keeps a zero from an infinite slope takes five operators. Plain products give
    # the same gradient or else a NaN, so the file falls back on the exact ones only then.
    plain = list(map(Tracer, with_plain_products([x.expression for x in exact], forward.written)))
    *found, norm = (xp.where(xp.isnan(plain[-1]), *pair) for pair in zip(exact, plain, strict=True))
    return Outcome(loss, weights, dict(zip(trained, found, strict=True)), norm)


def _assemble(
    forward: Forward,
    outputs: Mapping[str, Expression],
    defaults: Mapping[str, tl.Array],
    weights: Mapping[str, tl.Array],
    by_row: Collection[str],
) -> onnx.ModelProto:
    """Return the file, once its `outputs` are written."""
    for stem, x in outputs.items():
        dtype, axes = held_as(x.dtype, forward.dtype), tl.Spec(x.shape, forward.dtype).axes
        forward.draft.give(declare(forward.draft.fresh(stem), dtype, axes), forward.written[x])
    graph = forward.draft.graph(forward.inputs)
    read = prune(graph) - defaults.keys()
    arrays = {name: array for name, array in weights.items() if name in read}
    size = sum(array.nbytes for array in (*arrays.values(), *defaults.values()))
    if size >= onnx.checker.MAXIMUM_PROTOBUF:
        raise tl.UsageError("An ONNX file holds less than 2 GB of weights and optimizer state.")
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    # What a step gives back is fed together, but a rate may be left out.
    groups = [[name] for name in defaults if f"{name}.next" not in outputs]
    groups.append([name for name in defaults if f"{name}.next" in outputs])
    add_optional_inputs(graph, forward.export("state").inside(), defaults, groups, by_row)
    return checked_model(graph, {"": OPSET})
