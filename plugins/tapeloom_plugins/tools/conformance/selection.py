"""Choosing the checks for a component, by its base class and what it declares, never by name."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import tapeloom as tl
from tapeloom.extend import Component
from tapeloom_plugins.tools.conformance import (
    data_checks,
    export_checks,
    file_checks,
    gradient_checks,
    layer_checks,
    training_checks,
)
from tapeloom_plugins.tools.conformance.example import Example
from tapeloom_plugins.tools.conformance.file_checks import can
from tapeloom_plugins.tools.conformance.guessing import AROUND_ZERO, SEQUENCES
from tapeloom_plugins.tools.conformance.rig import Rig, is_differentiable, run

Selection = dict[str, Callable[[], None]]


def select(example: Example, cls: type) -> Selection:
    """Return the checks, by name, for an example of `cls`."""
    is_optimizer, component = issubclass(cls, tl.Optimizer), example.component
    trains = issubclass(cls, tl.Optimizer | tl.Schedule | tl.Callback)
    reads, writes = (issubclass(cls, tl.Serializer) and can(cls, k) for k in ("read", "write"))
    table = (
        ("settings", file_checks.settings, issubclass(cls, Component)),
        ("shapes and dtypes", training_checks.shapes_and_dtypes, is_optimizer),
        ("descent", training_checks.descent, is_optimizer),
        ("backends", training_checks.backends, is_optimizer),
        ("separate runs", training_checks.separate_runs, is_optimizer),
        ("loaded weights", training_checks.loaded_weights, is_optimizer),
        ("merged ranges", training_checks.merged_ranges, is_optimizer and component.elementwise),
        ("repeatability", training_checks.repeatability, trains),
        ("exact resume", training_checks.exact_resume, trains),
        ("factors", training_checks.factors, issubclass(cls, tl.Schedule)),
        ("sampling", data_checks.sampling, issubclass(cls, tl.Initializer)),
        ("measuring", data_checks.measuring, issubclass(cls, tl.Metric)),
        ("exact resume", data_checks.batching, issubclass(cls, tl.Source)),
        ("untouched inputs", file_checks.untouched_snapshot, writes),
        ("damaged files", file_checks.damaged_files, reads),
        ("save and load", file_checks.round_trip, reads and writes),
        ("metadata", file_checks.metadata, reads and writes),
        ("exact resume", file_checks.exact_resume, reads and writes),
    )
    selection: Selection = {k: functools.partial(f, example) for k, f, suits in table if suits}
    if isinstance(component, tl.Layer):
        selection |= _for_layer(Rig(component, example.inputs))
    if isinstance(component, tl.Activation):
        inputs = example.inputs or (SEQUENCES,)
        selection |= _for_layer(Rig(layer := tl.layers.Activation(component), inputs))
        if inputs[0] is AROUND_ZERO:  # That range is a guess, and not the function's domain.
            unlimited = Rig(layer, (SEQUENCES,))
            selection |= _on_rig({"large inputs": layer_checks.large_inputs}, unlimited)
        # A backend may compile an activation into its recurrent loop, apart from the layer.
        in_cell = Rig(tl.layers.RNN(4, component), (SEQUENCES,))
        selection |= _on_rig({"backends, in a cell": layer_checks.backends}, in_cell)
    return selection


def _on_rig(functions: dict[str, Any], rig: Rig) -> Selection:
    run_check = layer_checks.naming_randomness
    return {name: functools.partial(run_check, check, rig) for name, check in functions.items()}


def _for_layer(rig: Rig) -> Selection:
    graph = rig.graph(shifted=True)
    chosen = {
        "shapes and dtypes": layer_checks.shapes_and_dtypes,
        "large inputs": layer_checks.large_inputs,
        "untouched inputs": layer_checks.untouched_inputs,
        "stale arena": layer_checks.stale_arena,
        "changing batch size": layer_checks.changing_batch_size,
        "repeatability": layer_checks.repeatability,
        "backends": layer_checks.backends,
        "save and load": layer_checks.save_and_load,
    }
    if is_differentiable(graph):
        if not rig.has_surrogate_gradient:
            chosen["gradients"] = gradient_checks.gradients
        chosen["frozen gradients"] = gradient_checks.frozen_gradients
        chosen["input used twice"] = gradient_checks.used_twice
        if _can_train(rig):
            chosen["exact resume"] = layer_checks.exact_resume
    shapes = [getattr(given, "shape", given) for given in rig.drawn.values()]
    if isinstance(rig.layer, tl.Cell) and all(shape[:1] == ("batch",) for shape in shapes):
        chosen["independent rows"] = layer_checks.independent_rows
    if can_export := bool(find_spec("onnx")) and not isinstance(rig.layer, tl.Loss):
        chosen["export"] = export_checks.export
    one_way = not any(getattr(rig.layer, "directions", {}).values())
    if type(rig.layer).state is not tl.Layer.state and one_way and len(rig.inputs) == 1:
        chosen["streaming"] = layer_checks.streaming
        if can_export:
            chosen["export with state"] = export_checks.export_with_state
    return _on_rig(chosen, rig)


def _can_train(rig: Rig) -> bool:
    """Whether any gradient reaches a parameter, in the layer or before it."""
    try:
        results = run(rig.model(rig.graph(shifted=True)), rig.arrays())
    except Exception:  # The check will meet this too, and describe it.
        return True
    return any(
        array.any()
        for label, array in results.items()
        if "gradient" in label and "input_" not in label
    )
